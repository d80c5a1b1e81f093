"""Images sampled at the points of a grid, whose coordinates run from -1 to 1.

Values are (images, channels, points) and a grid is (images, points, axes). `planes` ends in all the memory of a plane.
`axes` has the length and the stride of each, innermost first. Only a `wide` plane needs 64 bits for its positions.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from tinygrad import UOp, dtypes

from torchless.mappings.elementwise import rounding
from torchless.mappings.language.declare import pointwise
from torchless.mappings.language.kernel import Array, Index, Kernel, Memory
from torchless.mappings.math.interpolation import neighbour_slopes, neighbour_weights

_RUN = 128  # points whose taps are worked out together
_CHANNELS = 16  # in a piece of work of `to_planes`


@pointwise(kinds="f")
def in_pixels(input: UOp, length: UOp, *, align_corners: bool) -> UOp:
    return (input + 1) * ((length - 1) * 0.5) if align_corners else (input + 1) * (length * 0.5) - 0.5


def _folded(input: UOp, length: UOp, padding_mode: str, align_corners: bool) -> tuple[UOp, UOp]:
    """The coordinate and its derivative, which is 0 at the very border."""
    slope = input.const_like(1)
    if padding_mode == "zeros":
        return input, slope
    if padding_mode == "reflection":
        low, span = (0.0, length - 1) if align_corners else (-0.5, length)
        distance = (input < low).where(low - input, input - low)
        phase = distance - ((distance / (span * 2)).trunc() * (span * 2)).detach()
        slope = (input < low).ne(phase < span).where(slope, -slope)
        input = (phase < span).where(phase, span * 2 - phase) + low
    is_above, is_below = input > 0, input < length - 1
    return is_above.where(is_below.where(input, length - 1), 0), (is_above & is_below).where(slope, 0)


@pointwise(kinds="f")
def into_image(input: UOp, length: UOp, *, padding_mode: str, align_corners: bool) -> UOp:
    return _folded(input, length, padding_mode, align_corners)[0]


class Method(NamedTuple):
    mode: str
    padding_mode: str
    align_corners: bool
    wide: bool


class _Tap(NamedTuple):
    is_inside: UOp
    place: UOp
    weight: UOp
    slope: UOp  # of the weight, along the grid's coordinate


def _taps(k: Kernel, point: UOp, size: Index, stride: Index, method: Method) -> list[_Tap]:
    """The neighbours along one axis."""
    length, whole = k.settle(size, point.dtype), dtypes.int64 if method.wide else dtypes.int32
    fold = functools.partial(
        _folded, length=length, padding_mode=method.padding_mode, align_corners=method.align_corners
    )
    source, cubic = in_pixels(point, length, align_corners=method.align_corners), method.mode == "bicubic"
    source, slope = (source, source.const_like(1)) if cubic else fold(source)
    if method.mode == "nearest":
        found = [(rounding.round_to_even(source), source.const_like(1), 0.0)]
    else:
        below = rounding.floor(source)
        weights, slopes = neighbour_weights(source - below, cubic), neighbour_slopes(source - below, cubic)
        coordinates = [fold(below + offset)[0] if cubic else below + offset for offset in weights]
        found = [*zip(coordinates, weights.values(), slopes, strict=True)]
    slope, taps = slope * (length - int(method.align_corners)) * 0.5, []
    for at, weight, change in found:
        is_inside = (at > -1) & (at < length)
        taps.append(
            _Tap(is_inside, is_inside.where(at, 0).cast(whole) * k.settle(stride, whole), weight, slope * change)
        )
    return taps


class _Corner(NamedTuple):
    """One neighbour of each point of a run. `factors` has its weight, or that weight's slope along each axis."""

    is_inside: Memory
    place: Memory
    factors: list[Memory]


def _kept(k: Kernel, step: UOp, value: UOp) -> Memory:
    room = k.scratch(value.dtype, 1 if k.on_gpu else _RUN)
    room[step] = value
    return room


def _corners(k: Kernel, grid: Array, run: Any, axes: Sequence[Index], method: Method, slopes: bool) -> list[_Corner]:
    (image, start, count), rank, corners = run, len(axes) // 2, []
    with k.plain_loop(count) as step:  # strided and scattered loads have their own loops, or nothing would vectorise
        points = [_kept(k, step, grid[image, start + step, axis]) for axis in range(rank)]
    with k.short_loop(count) as step:
        each_axis = [_taps(k, point[step], axes[2 * at], axes[2 * at + 1], method) for at, point in enumerate(points)]
        for taps in (corner[::-1] for corner in itertools.product(*each_axis[::-1])):
            inside, places, *_ = zip(*taps, strict=True)
            is_inside, place = functools.reduce(UOp.__and__, inside), functools.reduce(UOp.add, places)
            factors = [
                functools.reduce(UOp.mul, [tap.slope if at == axis else tap.weight for at, tap in enumerate(taps)])
                for axis in (range(rank) if slopes else [None])
            ]
            kept = [_kept(k, step, value) for value in (is_inside.cast(place.dtype), place, *factors)]
            corners.append(_Corner(kept[0], kept[1], kept[2:]))
    return corners


def _gathered(k: Kernel, planes: Array, image: UOp, channel: UOp, count: Index, corners: list[_Corner]) -> list[Memory]:
    with k.plain_loop(count) as step:
        return [_kept(k, step, planes[image, channel, k.settle(each.place[step], k.index_dtype)]) for each in corners]


def _blended(corners: list[_Corner], values: list[Memory], step: UOp, factor: int) -> UOp:
    pairs = zip(corners, values, strict=True)
    terms = [each.is_inside[step].ne(0).where(value[step], 0) * each.factors[factor][step] for each, value in pairs]
    return functools.reduce(UOp.add, terms)


def sample(k: Kernel, out: Array, planes: Array, grid: Array, *axes: Index, method: Method) -> None:
    with k.tiles([out.shape[0], out.shape[2]], _RUN) as ((image,), start, count):
        corners = _corners(k, grid, (image, start, count), axes, method, slopes=False)
        with k.loop(out.shape[1]) as channel:
            values = _gathered(k, planes, image, channel, count, corners)
            with k.short_loop(count) as step:
                out[image, channel, start + step] = _blended(corners, values, step, 0)


def to_grid(k: Kernel, out: Array, gradient: Array, planes: Array, grid: Array, *axes: Index, method: Method) -> None:
    with k.tiles(out.shape[:2], _RUN) as ((image,), start, count):
        corners = _corners(k, grid, (image, start, count), axes, method, slopes=True)
        with k.short_loop(count) as step:
            totals = [_kept(k, step, UOp.const(0, out.format.opmath)) for _ in axes[::2]]
        with k.loop(planes.shape[1]) as channel:
            values = _gathered(k, planes, image, channel, count, corners)
            with k.short_loop(count) as step:
                incoming = gradient[image, channel, start + step]
                for axis, total in enumerate(totals):
                    total[step] = _blended(corners, values, step, axis) * incoming + total[step]
        with k.plain_loop(count) as step:
            for axis, total in enumerate(totals):
                out[image, start + step, axis] = total[step]


def to_planes(k: Kernel, out: Array, gradient: Array, grid: Array, *axes: Index, method: Method) -> None:
    """One thread makes all the sums of a plane, so this suits only the CPU."""
    with k.tiles(out.shape[:2], _CHANNELS) as ((image,), first, channels):
        with k.loops([channels, out.shape[2]]) as (channel, place):
            out[image, first + channel, place] = UOp.const(0, out.format.opmath)
        with k.loop((grid.shape[1] + _RUN - 1) // _RUN) as number:
            start, count = k.settle(number * _RUN), k.settle((-number * _RUN + grid.shape[1]).minimum(_RUN))
            corners = _corners(k, grid, (image, start, count), axes, method, slopes=False)
            with k.loop(channels) as channel, k.plain_loop(count) as step:
                incoming = gradient[image, first + channel, start + step]
                for corner in corners:
                    with k.when(corner.is_inside[step].ne(0)):
                        index = image, first + channel, k.settle(corner.place[step], k.index_dtype)
                        out[index] = corner.factors[0][step] * incoming + out[index]
