"""Both passes over a uint8 image in one kernel, whose plan serves every crop of it."""

from __future__ import annotations

import functools

import numpy as np

from torchless.core.lazy import fusion
from torchless.core.lazy.reordering import CHANNELS_LAST
from torchless.core.primitives.pointwise import copied
from torchless.core.primitives.transfer import from_array
from torchless.core.routes.bands import Band, FixedPoint
from torchless.core.routes.candidate import Direct
from torchless.core.routes.problems import Resampling
from torchless.core.tensor import Tensor, dtypes, uninitialised, wrap
from torchless.core.tensor.layout import Layout, packed
from torchless.mappings.kernels.cpu import byte_resampling
from torchless.mappings.kernels.cpu.byte_resampling import BLOCK, RING, SPAN, STRIP

_FEWEST_STRIPS, _CACHED_SPAN = 4, 512
_WIDEST_PIXEL = 4  # bytes. More channels than that are resized as planes


@functools.lru_cache(512)
def _table(band: Band, taps: int) -> np.ndarray:
    assert band.weights is not None
    table, weights = np.zeros((taps + 4, len(band.starts)), np.int32), band.weights.T[: band.taps]
    table[0], table[1], table[3 : 3 + band.taps] = band.starts, band.counts, weights & 0xFFFF
    table[2 : 2 + band.taps] |= weights << 16
    return table


def _pixel_bytes(out: Layout) -> int:
    return 1 if out.contiguous or out.shape[1] > _WIDEST_PIXEL else out.shape[1]


def _ring_rows(problem: Resampling) -> int:
    return 1 << (problem.taps + BLOCK).bit_length()


def _strip_bytes(problem: Resampling) -> int:
    """Threads that write narrow strips share cache lines, but a wide strip's sources overflow L1."""
    plenty = problem.out.numel // problem.out.shape[2] // _FEWEST_STRIPS
    return max(min(STRIP, _CACHED_SPAN // problem.step, RING // _ring_rows(problem), plenty) & -64, 64)


class Strips(Direct[Resampling]):
    name, kind = "strip resampling", "resampling"

    def supports(self, problem: Resampling) -> bool:
        pixel = _pixel_bytes(problem.out)
        span = (_strip_bytes(problem) + pixel) * problem.step + (problem.taps + 4) * pixel
        return span <= SPAN and _ring_rows(problem) * 64 <= RING

    def run(self, problem: Resampling, images: Tensor, across: FixedPoint, down: FixedPoint) -> Tensor:
        out, pixel = problem.out, _pixel_bytes(problem.out)
        out = out if pixel > 1 or out.contiguous else packed(out.shape, out.dtype, out.device)
        if images._layout.strides[3] != pixel or (pixel > 1 and images._layout.strides[1] != 1):
            images = copied(images, packed(images.shape, out.dtype, out.device, CHANNELS_LAST if pixel > 1 else None))
        (count, channels, height, width), storage = out.shape, images._storage
        result, rows = uninitialised(out), (count, channels // pixel, height, width * pixel)
        fusion.materialise(storage)
        numbers = images._offset, *images._layout.strides[:3], across.band.taps, across.bits, down.band.taps, down.bits
        target = wrap(result._storage, packed(rows, out.dtype, out.device))
        source = wrap(storage, packed((storage.reach,), out.dtype, out.device))
        tables = [from_array(_table(each.band, problem.taps)) for each in (across, down)]
        sizes, work = (_strip_bytes(problem), _ring_rows(problem)), out.numel * problem.taps
        scalars = [fusion.Number(number, dtypes.int64) for number in numbers]
        fusion.launch(byte_resampling.resample, [target], source, *tables, *sizes, *scalars, work=work, pixel=pixel)
        return result
