"""Runs the kernels of 3x3 convolution by Winograd's method, on some rows of tiles at a time. CPU only."""

import os
from collections.abc import Callable, Iterator

import numpy as np

from torchless.core.lazy import fusion, observing
from torchless.core.primitives import transfer
from torchless.core.routes.matmul import multiply
from torchless.core.tensor import Tensor, dtypes, empty
from torchless.core.tensor.layout import Shape, image_pieces
from torchless.engine.backends.cpu.cpu_device import pool
from torchless.engine.codegen import llvm
from torchless.mappings.kernels.cpu import winograd_transforms

_SCRATCH = 1 << 21  # values of turned patches at a time
IS_ALLOWED = os.environ.get("TORCHLESS_WINOGRAD") != "0"


def is_structured(weight: Tensor) -> bool:
    """Whether the first filter looks made by hand: masked, of one sign, or of short binary fractions.

    Programs rely on the exact zeros and counts that such weights give. This method would put its rounding there.
    """
    fusion.readable(weight._storage)
    with observing.paused():
        taps = transfer.to_array(weight.detach()[0]) * np.float32(256)
    has_zeros = np.count_nonzero(taps) < 0.9 * taps.size
    return bool(has_zeros or taps.min() >= 0 or taps.max() <= 0 or (taps == np.rint(taps)).all())


def _covering(size: int, step: int) -> int:
    return -(-size // step)


def _pieces(result: Shape, channels: int) -> Iterator[tuple[slice, slice]]:
    """Images, and rows of tiles."""
    per_tile = 36 * _covering(channels, llvm.vector_lanes()) * llvm.vector_lanes()
    limit = max(_SCRATCH, per_tile * winograd_transforms.MOST_TILES)
    return image_pieces(result[0], _covering(result[2], 4), per_tile * _covering(result[3], 4), limit)


def _turned(kernel: Callable[..., None], source: Tensor, before: Shape, band: slice, across: int, group: int) -> Tensor:
    """A band of tiles of each image, as (36, groups of tiles, blocks of channels, tiles in a group, lanes)."""
    lanes, rows, device = llvm.vector_lanes(), band.stop - band.start, source.device
    tiles, blocks = len(source) * rows * across, _covering(source.shape[1], lanes)
    shape = (len(source), blocks, rows * 4 + 2, _covering(across * 4 + 2, lanes) * lanes, lanes)
    lines, groups = empty(shape, dtypes.float32, device), _covering(tiles, group)
    fusion.launch(winograd_transforms.interleave, [lines], source, *before, band.start * 4)
    # The odd gap between the 36 planes keeps them from sharing lines of the cache.
    planes = empty((36, groups * blocks * group * lanes + 48), dtypes.float32, device)
    turned = planes[:, :-48].unflatten(1, (groups, blocks, group, lanes))
    fusion.launch(kernel, [turned], lines, tiles, rows, across, group=group)
    return turned


def correlate(input: Tensor, weight: Tensor, before: Shape, shape: Shape, mirrored: bool = False) -> Tensor:
    images, filters, height, width = shape
    panel, down, across = 2 * llvm.vector_lanes(), _covering(height, 4), _covering(width, 4)
    panels = _covering(filters, panel)
    result = empty((images, panels * panel, down * 4, across * 4), dtypes.float32, input.device)
    fusion.readable(weight._storage)
    for some, band in _pieces(shape, input.shape[1]):
        source, rows = input[some], band.stop - band.start
        if some.start or band.start:
            fusion.may_fold_again(source._storage)
        tiles = len(source) * rows * across
        group = 4 if -tiles % 4 < -tiles % 6 and tiles < 48 else 6
        patches = _turned(winograd_transforms.turn_patches, source, before, band, across, group)
        groups = patches.shape[1]
        parts = max(
            _covering(groups * group, winograd_transforms.MOST_TILES), min(_covering(pool.count, panels), groups)
        )
        sizes = tiles, rows, across, _covering(groups, parts)
        target, work = result[some, :, band.start * 4 : band.stop * 4], patches.numel() * filters
        fusion.launch(
            winograd_transforms.combine, [target], patches, weight, *sizes, work=work, group=group, mirrored=mirrored
        )
    return result[:, :filters, :height, :width]


def pays_for_weights(result: Shape) -> bool:
    """The 36 sums for each filter and channel are stored, which takes enough tiles to make up for."""
    return result[0] * _covering(result[2], 4) * _covering(result[3], 4) >= 32 and result[1] >= 16


def weight_gradient(input: Tensor, gradient: Tensor, before: Shape) -> Tensor:
    """The adjoint of `correlate` in the weight."""
    filters, channels, across, total = gradient.shape[1], input.shape[1], _covering(gradient.shape[3], 4), None
    for some, band in _pieces(gradient.shape, channels):
        patches = _turned(winograd_transforms.turn_patches, input[some], before, band, across, 1).flatten(2)
        tiles = _turned(winograd_transforms.turn_gradients, gradient[some], (0, 0), band, across, 1).flatten(2)
        sums = multiply(tiles[..., :filters].transpose(1, 2), patches, dtypes.float32)
        piece = empty((filters, patches.shape[2], 3, 3), dtypes.float32, input.device)
        fusion.launch(winograd_transforms.turn_to_taps, [piece], sums)
        total = piece if total is None else total.add_(piece)
    assert total is not None
    return total[:, :channels]
