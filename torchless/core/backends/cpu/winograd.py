"""3x3 convolutions and their gradients by Winograd's F(4x4, 3x3), on some rows of tiles at a time.

Kernels check each result and compute the doubtful ones again. Python reads no value, so a replay makes the same checks.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from torchless.core.lazy import fusion
from torchless.core.primitives.padding import padded
from torchless.core.routes.candidate import Direct
from torchless.core.routes.matmul import multiply
from torchless.core.routes.problems import Convolution
from torchless.core.tensor import Tensor, dtypes, empty, strides, uninitialised, wrap
from torchless.core.tensor.layout import Layout, Shape, image_pieces, packed, strided
from torchless.core.tensor.limits import finfo
from torchless.core.tensor.shape_caches import shape_cache
from torchless.engine.backends.cpu import amx
from torchless.engine.backends.cpu.cpu_device import pool
from torchless.engine.codegen import llvm
from torchless.mappings.kernels.cpu import winograd_fallback, winograd_transforms
from torchless.mappings.kernels.cpu.winograd_checks import RESULT_PLANES, WEIGHT_PLANES
from torchless.mappings.kernels.cpu.winograd_transforms import Grid, transform_tiles

# Values of transformed patches at a time. A weight's pieces must be summed.
_SCRATCH, _WEIGHT_SCRATCH = 1 << 19, 1 << 20
_WIDEST_SEGMENT = 31  # tiles, whose patches are 126 pixels wide
# Each pending input has kernels of its own, which are slow to compile. Beside so many filters, storing one that stays
# in the cache costs nothing.
_FOLDED_FROM, _MANY_FILTERS = 1 << 20, 128
_FEWEST_FOR_AMX = 128  # filters, from which im2col wins: AMX has sixteen times the peak rate of float32
_IS_ALLOWED = os.environ.get("TORCHLESS_WINOGRAD") != "0"


def _ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def _pieces(result: Shape, channels: int, scratch: int = _SCRATCH) -> Iterator[tuple[slice, slice]]:
    """Images, and rows of tiles."""
    per_tile = 36 * _ceil_div(channels, llvm.vector_lanes()) * llvm.vector_lanes()
    limit = max(scratch, per_tile * winograd_transforms.MOST_TILES)
    return image_pieces(result[0], _ceil_div(result[2], 4), per_tile * _ceil_div(result[3], 4), limit)


class _Transform(NamedTuple):
    """One launch of a kernel that transforms tiles."""

    source: Layout
    offset: int
    memory: Layout
    transformed: Layout  # (planes, blocks of channels, tiles, lanes)
    grid: Grid
    options: dict[str, Any]

    def run(self, input: Tensor, of_gradient: bool = False) -> Tensor:
        transformed = wrap(uninitialised(self.memory)._storage, self.transformed)
        source = wrap(input._storage, self.source, input._offset + self.offset)
        fusion.launch(transform_tiles, [transformed], source, *self.grid, of_gradient=of_gradient, **self.options)
        return transformed


def _in_pixels(input: Layout, images: int) -> Layout:
    """Of (images, channels, frames, rows, columns), with the last two as one."""
    _, channels, frames, height, width = input.shape
    steps = *input.strides[:3], input.strides[4 if width > 1 else 3]
    return strided((images, channels, frames, height * width), steps, input.dtype, input.device)


def _transform(
    input: Layout, before: Shape, piece: tuple[slice, slice], result: Shape, group: int | None
) -> _Transform:
    """`input` is (images, channels, frames, rows, columns).

    A weight's gradient has no `group`, and each tile's channels are together.
    """
    (some, band), (images, channels, frames, height, width), lanes = piece, input.shape, llvm.vector_lanes()
    images, down, blocks = len(range(images)[some]), band.stop - band.start, _ceil_div(channels * frames, lanes)
    source, across = _in_pixels(input, images), _ceil_div(result[3], 4)
    planes = RESULT_PLANES if group else WEIGHT_PLANES
    tiles = _ceil_div(images * down * across, group or 1) * (group or 1)
    plane = blocks * tiles * lanes + 48  # the odd gap keeps the planes from mapping to the same cache sets
    steps = (plane, tiles * lanes, lanes, 1) if group else (plane, lanes, blocks * lanes, 1)
    transformed = strided((planes, blocks, tiles, lanes), steps, dtypes.float32, input.device)
    segment = _ceil_div(across, _ceil_div(across, _WIDEST_SEGMENT))
    rows = _ceil_div(down, _ceil_div(down, (winograd_transforms.MOST_PIXELS // (segment * 4 + 2) - 2) // 4))
    low_bits = 0b1111 << (23 + round(math.log2(finfo(input.dtype).eps)))
    grid = Grid(height, width, before[0], before[1], band.start, down, across, rows, segment, low_bits, *result[2:])
    memory = packed((planes * plane,), dtypes.float32, input.device)
    options = {"channels_last": input.strides[1] == frames == 1 and channels % lanes == 0, "for_weights": not group}
    return _Transform(source, some.start * input.strides[0], memory, transformed, grid, options)


def _with_whole_images(input: Tensor) -> Tensor:
    """With no gap between one row and the next."""
    (*_, height, width), (*_, row, column) = input._layout.shape, input._layout.strides
    return input if row == width * column or 1 in (height, width) else input.contiguous()


class _Plan(NamedTuple):
    source: Layout
    whole: Layout  # the result, with room for whole tiles
    wanted: Layout
    doubts: Layout  # (images, tiles down, tiles across, filters)
    launches: list[tuple[Any, ...]]  # for each piece


@shape_cache
def _plan(input: Layout, before: Shape, shape: Shape, threads: int) -> _Plan:
    images, filters, height, width = shape
    input = input if len(input.shape) == 5 else strides.unsqueezed(input, 2)
    panel, down, across = 2 * llvm.vector_lanes(), _ceil_div(height, 4), _ceil_div(width, 4)
    panels, launches = _ceil_div(filters, panel), []
    usual = 8 if llvm.vector_lanes() == 16 else 6  # tiles whose sums stay in registers together
    whole = packed((images, panels * panel, down * 4, across * 4), dtypes.float32, input.device)
    doubts = packed((images, down, across, panels * panel), dtypes.float32, input.device)
    for some, band in _pieces(shape, input.shape[1] * input.shape[2]):
        count, rows = len(range(images)[some]), band.stop - band.start
        tiles = count * rows * across
        group = 4 if -tiles % 4 < -tiles % usual and tiles < 48 else usual
        transform, groups = _transform(input, before, (some, band), shape, group), _ceil_div(tiles, group)
        parts = _ceil_div(groups * group, winograd_transforms.MOST_TILES)
        while parts * panels % threads and parts * panels < 4 * threads and parts < groups:
            parts += 1
        target = strided((count, panels * panel, rows * 4, across * 4), whole.strides, dtypes.float32, input.device)
        offset = some.start * whole.strides[0] + band.start * 4 * whole.strides[2]
        marks = packed((tiles, panels * panel), dtypes.float32, input.device)
        places = (target, offset), (marks, some.start * doubts.strides[0] + band.start * doubts.strides[1])
        launches.append((transform, *places, (tiles, rows, across, _ceil_div(groups, parts)), group))
    wanted = strided(shape, whole.strides, dtypes.float32, input.device)
    return _Plan(_in_pixels(input, images), whole, wanted, doubts, launches)


def _correlate(input: Tensor, weight: Tensor, before: Shape, shape: Shape, mirrored: bool) -> Tensor:
    """`weight` is (filters, channels, 9)."""
    plan = _plan(input._layout, before, shape, pool.count)
    result, doubts = uninitialised(plan.whole), uninitialised(plan.doubts)
    fusion.materialise(weight._storage)
    if input._layout.numel < _FOLDED_FROM and shape[1] >= _MANY_FILTERS:
        fusion.stored(input)
    for transform, target, marks, sizes, group in plan.launches:
        patches = transform.run(input)
        settings = {"work": transform.transformed.numel * (shape[1] + 64) // 16, "group": group}
        outputs = wrap(result._storage, *target), wrap(doubts._storage, *marks)
        fusion.launch(winograd_transforms.combine, outputs, patches, weight, *sizes, int(mirrored), **settings)
        fusion.may_fold_again(input._storage)
    source, sizes = wrap(input._storage, plan.source, input._offset), (input._layout.shape[-1], *before)
    work = plan.doubts.numel * weight._layout.shape[1] // 4  # usually far less, but threads must share it if not
    fusion.launch(winograd_fallback.redo_tiles, [result], source, weight, doubts, int(mirrored), *sizes, work=work)
    return wrap(result._storage, plan.wanted)


def _correlate_frames(windows: Tensor, weight: Tensor, before: Shape, shape: Shape) -> Tensor:
    """A video's frames are images, in which the frames that a window covers are more channels.

    `windows` is (videos, channels, frames of the result, rows, columns, frames in a window).
    """
    fusion.materialise(windows._storage)
    taps, each = weight.reshape(len(weight), -1, 9), (shape[2], shape[1], *shape[3:])
    videos = [_correlate(_with_whole_images(one.permute(1, 0, 4, 2, 3)), taps, before, each, False) for one in windows]
    if len(videos) == 1:
        return videos[0].transpose(0, 1)[None]
    result = empty(shape, dtypes.float32, windows.device)
    for target, video in zip(result, videos):
        target.copy_(video.transpose(0, 1))
    return result


def _redo_taps(taps: Tensor, doubts: Tensor, input: Tensor, gradient: Tensor, before: Shape, band: slice) -> None:
    """For the part of the weight's gradient that comes from a band of rows of tiles."""
    skipped = band.start * 4
    gradient = gradient[:, :, skipped : band.stop * 4]
    images, _, rows, columns = gradient.shape
    planes = []
    for source, marks, place in ((input, doubts.t(), (*before, skipped)), (gradient, doubts, (0, 0, 0))):
        planes.append(empty((len(marks), images, rows + 2, columns + 2), dtypes.float32, input.device))
        fusion.launch(winograd_fallback.pad_planes, planes[-1:], source, marks, *place)
    fusion.launch(winograd_fallback.redo_taps, [taps], *planes, doubts)


def _weight_gradient(input: Tensor, gradient: Tensor, before: Shape) -> Tensor:
    filters, channels, total = gradient.shape[1], input.shape[1], None
    input, gradient = (fusion.stored(_with_whole_images(each)) for each in (input, gradient))

    def transformed(source: Tensor, padding: Shape, piece: tuple[slice, slice], of_gradient: bool) -> Tensor:
        transform = _transform(strides.unsqueezed(source._layout, 2), padding, piece, gradient.shape, None)
        return transform.run(source, of_gradient).transpose(1, 2).flatten(2)

    for piece in _pieces(gradient.shape, channels, _WEIGHT_SCRATCH):
        patches, tiles = transformed(input, before, piece, False), transformed(gradient, (0, 0), piece, True)
        sums = multiply(tiles[..., :filters].transpose(1, 2), patches, dtypes.float32)
        taps = empty((filters, patches.shape[2], 3, 3), dtypes.float32, input.device)
        doubts = empty(taps.shape[:2], dtypes.float32, input.device)
        fusion.launch(winograd_transforms.transform_wgrad, [taps, doubts], sums)
        _redo_taps(taps, doubts[:, :channels], input[piece[0]], gradient[piece[0]], before, piece[1])
        total = taps if total is None else total.add_(taps)
    assert total is not None
    return total[:, :channels]


class Fprop(Direct[Convolution]):
    name, kind = "Winograd convolution", "fprop"

    def supports(self, problem: Convolution) -> bool:
        geometry = problem.geometry
        is_3x3 = len(problem.taps) in (2, 3) and problem.taps[-2:] == (3, 3)
        is_plain = is_3x3 and max(*geometry.stride[-2:], *geometry.dilation, geometry.groups) == 1
        fits = min(problem.input.shape[-2:]) >= 2 and min(geometry.before) >= 0
        return is_plain and fits and dtypes.opmath(problem.input.dtype) is dtypes.float32

    def pays(self, problem: Convolution) -> bool:
        filters, channels, *_ = problem.weight.shape
        if problem.input.dtype is dtypes.bfloat16 and filters >= _FEWEST_FOR_AMX and amx.is_usable():
            return False
        if problem.input.shape[-1] < 128 and max(problem.geometry.before[-2:]) > 1:
            return False  # the border's tiles have windows of padding, and would all be computed again
        if math.prod(problem.output.shape[-2:]) < 9 or filters < 3:
            return False  # most of a tile, or of a vector of filters, would be thrown away
        if len(problem.taps) == 3 and filters > 3 and min(filters, channels) < 32 and llvm.vector_lanes() == 8:
            return False  # the indirect convolution needs no padded copy
        return _IS_ALLOWED and channels >= 16 and problem.output.numel * channels >= 1 << 19

    def run(self, problem: Convolution, input: Tensor, weight: Tensor) -> Tensor:
        (stride, before, after, *_), shape = problem.geometry, problem.out.shape
        if input.ndim == 4:
            return _correlate(_with_whole_images(input), weight.flatten(2), before, shape, False)
        if before[0] or after[0]:
            input = padded(input, (before[0], 0, 0), (after[0], 0, 0))
        return _correlate_frames(input.unfold(2, weight.shape[2], stride[0]), weight, before[1:], shape)


def _as_fprop(dgrad: Convolution) -> Convolution:
    return Convolution("fprop", dgrad.output, strides.transposed(dgrad.weight, 0, 1), dgrad.input, dgrad.reversed())


class Dgrad(Fprop):
    """Mirrors the filters as it transforms them."""

    name, kind = "Winograd dgrad", "dgrad"

    def supports(self, problem: Convolution) -> bool:
        return len(problem.taps) == 2 and super().supports(_as_fprop(problem))

    def pays(self, problem: Convolution) -> bool:
        return super().pays(_as_fprop(problem))

    def run(self, problem: Convolution, gradient: Tensor, weight: Tensor) -> Tensor:
        taps, before = weight.transpose(0, 1).flatten(2), problem.reversed().before
        return _correlate(_with_whole_images(gradient), taps, before, problem.out.shape, True)


class Wgrad(Fprop):
    name, kind = "Winograd wgrad", "wgrad"

    def supports(self, problem: Convolution) -> bool:
        return len(problem.taps) == 2 and super().supports(problem)

    def pays(self, problem: Convolution) -> bool:
        """The 36 sums for each filter and channel are stored, which takes enough tiles to make up for."""
        images, filters, rows, columns = problem.output.shape
        is_wide = filters >= 16 and filters * problem.weight.shape[1] >= 64 * 64  # both operands are transformed
        return images * _ceil_div(rows, 4) * _ceil_div(columns, 4) >= 32 and is_wide and super().pays(problem)

    def run(self, problem: Convolution, input: Tensor, gradient: Tensor) -> Tensor:
        return _weight_gradient(input, gradient, problem.geometry.before)
