"""Depthwise convolution of float32 images on the CPU, a band of one plane at a time.

The band is copied with its padding. Results keep the copy's pitch, which makes all their rows one long run.
"""

import functools
import itertools
from typing import Any, NamedTuple

from tinygrad import UOp, dtypes

from torchless.mappings.language.cpu_kernel import CpuKernel
from torchless.mappings.language.fusable import for_any_size, fusable
from torchless.mappings.language.iteration import strips
from torchless.mappings.language.kernel import Array, Index, Memory

ROOM, SLACK = 8000, 64  # values in a band, and after it for the last vector


class Bands(NamedTuple):
    height: Any  # rows of results in each
    pitch: Any
    top: Any  # padding
    left: Any
    row_gap: Any
    column_gap: Any

    def offset(self, y: Index, x: Index) -> Index:
        return self.row_gap * self.pitch * y + self.column_gap * x


def _cleared(k: CpuKernel, memory: Memory, count: UOp) -> None:
    with k.loop((count + k.lanes - 1) // k.lanes) as step:
        memory[step * k.lanes] = k.join([0.0] * k.lanes)


def _copy_band(
    k: CpuKernel, plane: Memory, source: Array, place: tuple[UOp, ...], rows: UOp, bands: Bands, taps: Any, stride: int
) -> None:
    """All that `rows` of results read, where `place` is the image, the channel and the first of those."""
    (*outer, first), (height, width) = place, source.shape[2:]
    top = k.settle(first * stride - bands.top)
    _cleared(k, plane, k.settle(rows * stride * bands.pitch + bands.offset(taps[0] - 1, taps[1] - 1) + SLACK // 2))
    start = k.settle(top.maximum(0))
    end = (top + (rows - 1) * stride + bands.row_gap * (taps[0] - 1) + 1).minimum(height)
    with k.loop(end - start) as row, k.short_loop(width) as column:
        plane[(start + row - top) * bands.pitch + bands.left + column] = source[*outer, start + row, column]


@fusable(reads_once=(1,), takes_epilogue=True)
@for_any_size
def slide_planes(
    k: CpuKernel, out: Array, source: Array, weight: Array, *sizes: Index, taps: tuple[int, int], stride: int
) -> None:
    """`weight` is (channels, *taps), and `stride` is 1 or 2."""
    (images, channels, height, width), bands, lanes = out.shape, Bands(*sizes), k.lanes
    with k.tiles([images, channels, height], bands.height) as ((image, channel), top, count):
        plane, totals = (k.scratch(dtypes.float32, ROOM + SLACK) for _ in range(2))
        first, rows = k.settle(top), k.settle(count)
        _copy_band(k, plane, source, (image, channel, first), rows, bands, taps, stride)
        factors = {tap: weight[channel, *tap] for tap in itertools.product(*map(range, taps))}
        across = [k.settle(bands.offset(0, x), k.index_dtype) for x in range(taps[1])]
        with k.loop(((rows - 1) * bands.pitch + width + lanes - 1) // lanes) as step:
            starts = [k.settle(step * (lanes * stride) + bands.offset(y, 0)) for y in range(taps[0])]

            def values(y: int, x: int) -> UOp:
                first = k.vector(plane, at := starts[y] + across[x])
                return first if stride == 1 else k.shuffle(first, k.vector(plane, at + lanes), range(0, 2 * lanes, 2))

            def total(y: int) -> UOp:
                terms = (values(y, x) * factors[y, x] for x in range(taps[1]))
                return k.settle(functools.reduce(lambda so_far, term: term + so_far, terms))

            totals[step * lanes] = functools.reduce(UOp.add, map(total, range(taps[0])))
        with k.loop(rows) as row, k.short_loop(width) as column:
            out[image, channel, first + row, column] = totals[row * bands.pitch + column]


@for_any_size
def weigh_planes(k: CpuKernel, out: Array, source: Array, gradient: Array, *sizes: Index, stride: int) -> None:
    """The adjoint of `slide_planes` in the weight."""
    (images, channels, height, width), bands, taps = gradient.shape, Bands(*sizes), out.shape[1:]
    with k.parallel([channels]) as (channel,):
        plane, factors = (k.scratch(dtypes.float32, ROOM + SLACK) for _ in range(2))
        with k.loops(taps) as tap:
            out[channel, *tap] = UOp.const(0, dtypes.float32)
        with k.loop(images) as image, strips(k, 0, height, bands.height) as (first, rows):
            _copy_band(k, plane, source, (image, channel, first), rows, bands, taps, stride)
            length = k.settle(((rows - 1) * bands.pitch + width + k.lanes - 1) // k.lanes)
            _cleared(k, factors, length * k.lanes)
            with k.loop(rows) as row, k.short_loop(width) as column:
                factors[row * bands.pitch + column] = gradient[image, channel, first + row, column]
            with k.loops(taps) as tap:
                corner = k.settle(bands.offset(*tap), k.index_dtype)

                def term(at: UOp) -> UOp:
                    """The gaps between rows hold zeros, which must not meet an infinity."""
                    return factors[at].eq(0).where(0, factors[at] * plane[corner + at * stride])

                out[channel, *tap] = out[channel, *tap] + k.fold("sum", dtypes.float32, [length * k.lanes], term)
