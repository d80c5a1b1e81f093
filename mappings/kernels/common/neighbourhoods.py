"""Results that each combine a few neighbours: resizing, pooling and sampling.

Tables have the result's dimensions, with a stride of 0 where they do not vary, and never point outside the source.
"""

import functools
import itertools
from typing import Any

from tinygrad import UOp

from torchless.mappings.language.kernel import Array, Index, Kernel

MOST_UNROLLED = 4
_RUN = 512


def combine_bands(
    k: Kernel, out: Array, source: Array, bounds: Array, gap: Index, *given: Any, kind: str, taps: int, divides: bool
) -> None:
    """The `sum` or `max` of values that lie `gap` apart in the source's last dimension, which `out` lacks.

    `bounds` ends in the first position and the count. There follow a divisor if it `divides`, and weights if there are
    any, which end in a dimension for the taps. `taps` is the highest count, or 0 if that is not compiled in.
    """
    dtype, weights = out.format.opmath, given[divides:]
    neutral, combine = (0, UOp.add) if kind == "sum" else (dtype.min, UOp.maximum)

    def bound(at: tuple[Index, ...], which: int) -> UOp:
        return k.settle(bounds[*at, which], k.index_dtype)

    def term(at: tuple[Index, ...], tap: Index, place: UOp) -> UOp:
        value = source[*at, place].cast(dtype)
        return value * weights[0][*at, tap] if weights else value

    def finish(at: tuple[Index, ...], total: UOp) -> None:
        out[at] = total / given[0] if divides else total

    if taps:
        with k.elements(out.shape) as at:
            first, count = bound(at, 0), bound(at, 1)
            terms = (
                (count > tap).where(term(at, tap, (count > tap).where(first + gap * tap, first)), neutral)
                for tap in range(taps)
            )
            finish(at, functools.reduce(combine, terms))
    elif k.on_gpu or not (isinstance(bounds.strides[-2], int) and bounds.strides[-2] == 0):
        with k.elements(out.shape) as at:
            first = bound(at, 0)
            finish(at, k.fold(kind, dtype, [bound(at, 1)], lambda tap: term(at, tap, tap * gap + first)))  # type: ignore[arg-type]
    else:  # a whole run has the same taps
        with k.tiles(out.shape, _RUN) as (outer, start, length):
            totals, first = k.scratch(dtype, _RUN), bound((*outer, 0), 0)
            with k.loop(length) as step:
                totals[step] = neutral
            with k.loops([bound((*outer, 0), 1), length]) as (tap, step):
                totals[step] = combine(totals[step], term((*outer, start + step), tap, tap * gap + first))
            with k.loop(length) as step:
                finish((*outer, start + step), totals[step])


def _first_maximum(taps: list[tuple[UOp, UOp]]) -> UOp:
    """Of values with their positions. NaN gets a pass of its own, which leaves the first to a maximum instruction."""
    best, found = taps[0]
    for value, position in taps[1:]:
        best, found = (value > best).where(value, best), (value > best).where(position, found)
    for value, position in taps[1:]:
        found = value.ne(value).where(position, found)
    return found


def first_maxima(k: Kernel, out: Array, source: Array, *axes: Any, widths: tuple[int, ...]) -> None:
    """The position in its plane of each window's first maximum, or of its last NaN. The source ends in that plane.

    Each of the plane's dimensions has three `axes`: the windows' first positions, their counts and the gap. If
    the highest counts are given as `widths`, and none is 0, the window is unrolled and takes no branches.
    """
    starts, counts, gaps = axes[::3], axes[1::3], axes[2::3]
    with k.elements(out.shape) as at:
        corner = [k.settle(start[at], k.index_dtype) for start in starts]

        def flat(place: list[UOp]) -> UOp:
            position = place[0]
            for size, coordinate in zip(source.shape[len(at) + 1 :], place[1:], strict=True):
                position = position * size + coordinate
            return position

        if widths:
            lasts = [k.settle(count[at], k.index_dtype) - 1 for count in counts]
            lines = [
                [first, *(k.settle(last.minimum(tap) * gap + first) for tap in range(1, width))]
                for first, last, gap, width in zip(corner, lasts, gaps, widths, strict=True)
            ]
            out[at] = _first_maximum([(source[*at, *place], flat(list(place))) for place in itertools.product(*lines)])
            return
        best, found = k.scratch(source.format.opmath), k.scratch(k.index_dtype)
        best[0], found[0] = source[*at, *corner], flat(corner)
        with k.loops([k.settle(count[at], k.index_dtype) for count in counts]) as taps:
            place = [tap * gap + first for first, tap, gap in zip(corner, taps, gaps, strict=True)]
            value = source[*at, *place]
            is_better = k.settle((value > best[0]) | value.ne(value))
            best[0], found[0] = is_better.where(value, best[0]), is_better.where(flat(place), found[0])
        out[at] = found[0]


def blend(k: Kernel, out: Array, planes: Array, weights: Array, places: Array, *, taps: int) -> None:
    """(images, channels, points), from the `places` in each plane, (images, taps, points). A negative one reads 0."""
    with k.elements(out.shape) as (image, channel, point):

        def term(tap: int) -> UOp:
            place = k.settle(places[image, tap, point], k.index_dtype)
            return (place < 0).where(0, planes[image, channel, place.maximum(0)]) * weights[image, tap, point]

        out[image, channel, point] = functools.reduce(UOp.add, map(term, range(taps)))
