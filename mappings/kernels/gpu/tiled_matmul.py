"""Matmul and convolution by CUTLASS's multistage main loop. A thread block makes one tile of the result.

After its batch dimensions `out` has one for split-K: each split sums a `span` of k, and the caller adds them up. Its
rows are made of aligned chunks of `chunk` values.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tinygrad import UOp, dtypes
from tinygrad.uop.ops import Ops

from torchless.mappings.kernels.gpu.multipliers import multiplier
from torchless.mappings.kernels.gpu.warps import Access, Accumulator, ColumnOrder, Locate, SharedTile, warp_size
from torchless.mappings.language.fusable import fusable
from torchless.mappings.language.gpu_kernel import GpuKernel, Mma
from torchless.mappings.language.kernel import Array, Index
from torchless.mappings.language.runs import Chunk

MOST_TAPS = 31  # of a convolution, added up over its dimensions
_MOST_PREFETCHED = 16  # single values of an operand that a thread holds in registers while it multiplies
_GROUP_M = 8  # rows of tiles that blocks go through together, so that those which run at once share operands in L2


class MatmulTiles(NamedTuple):
    m: int
    n: int
    k: int
    warps: tuple[int, int]  # along m and n. Each takes a multiple of 16 of both
    stages: int  # of the operands in shared memory, which are loaded while an earlier one is multiplied
    mma: Mma | None = None
    channels_last: bool = False  # of a convolution: k runs over channels first, and then taps
    resident: int = 1  # blocks for which a multiprocessor is to have registers, where all loads are vectorised


class Operand(NamedTuple):
    array: Array
    access: Access
    outer: Index
    # From the batch, the outer index and k, to a position, and whether there is a value and not padding.
    locate: Callable[[Sequence[UOp], UOp, UOp], tuple[Index, UOp | bool]]


class Result(NamedTuple):
    """The functions take a row and a column."""

    array: Array
    chunk: int
    locate: Callable[[UOp, UOp], Sequence[UOp]]  # in the array, after its batch and split
    bias: Callable[[Sequence[UOp], UOp, UOp], UOp] | None  # which takes the batch first


def _tile_of_block(k: GpuKernel, block: UOp, tiles_m: Index, tiles_n: Index) -> tuple[UOp, UOp]:
    """Grouped ordering, as in Triton's matmul."""
    group, within = k.unravel(block, [tiles_m, _GROUP_M * tiles_n])
    tile_n, tile_m = k.unravel(within, [tiles_n, (tiles_m - group * _GROUP_M).minimum(_GROUP_M)])
    return group * _GROUP_M + tile_m, tile_n


def _main_loop(
    k: GpuKernel,
    tiles: MatmulTiles,
    leading: Sequence[Index],
    operands: tuple[Operand, Operand],
    size_k: Index,
    span: UOp,
    result: Result,
) -> None:
    sides, stages = (tiles.m, tiles.n), tiles.stages
    threads = math.prod(tiles.warps) * warp_size(tiles.mma)
    shared = [
        SharedTile(k, operand.array, operand.access, tiles.mma, side, tiles.k, stages, swizzled=bool(tiles.mma))
        for operand, side in zip(operands, sides)
    ]
    tiles_m, tiles_n = ((operand.outer + side - 1) // side for operand, side in zip(operands, sides))
    resident = tiles.resident if all(operand.access.vectorised for operand in operands) else 1
    with k.grid([*leading, tiles_m * tiles_n], threads, resident) as (*batch, split, block):
        warps = multiplier(k, threads, operands[0].array.format, tiles.mma)
        corner = [k.settle(at * side) for at, side in zip(_tile_of_block(k, block, tiles_m, tiles_n), sides)]
        start = k.settle(split * span)
        end = k.settle((start + span).minimum(size_k))
        acc = warps.accumulator(tiles.m // tiles.warps[0], tiles.n // tiles.warps[1])
        top = k.settle(warps.warp // tiles.warps[1] * acc.height)
        left = k.settle(warps.warp % tiles.warps[1] * acc.width)
        # Columns are permuted on their way into shared memory. A vectorised load along n keeps them together, so then
        # that is done on their way out, or else to the sums.
        stored, natural = (ColumnOrder(acc.atom[1], acc.width, chunk) for chunk in (result.chunk, 1))
        stay_together = operands[1].access.vectorised and not operands[1].access.k_major
        loaded = natural if stay_together else stored
        summed = natural if stay_together and not warps.reads_single_values else stored
        b = shared[1] if summed is loaded else shared[1].reordered(lambda column: left + summed.of_line(column))

        def load(step: UOp, stage: UOp) -> list[Callable[[], None]]:
            def located(operand: Operand, first: UOp) -> Locate:
                def locate(line: UOp, at: UOp) -> tuple[Index, UOp]:
                    outer, at_k = first + (loaded.of_line(line) if operand is operands[1] else line), first_k + at
                    # Past the edge, the last line or chunk stands in: its results are never stored.
                    last = operand.outer - (1 if operand.access.k_major else shared[operand is operands[1]].width)
                    position, exists = operand.locate(batch, k.settle(outer.minimum(last)), k.settle(at_k))
                    return position, at_k < end if exists is True else (at_k < end) & exists

                return locate

            first_k = k.settle(start + step * tiles.k)
            unfinished = []
            for tile, operand, first in zip(shared, operands, corner, strict=True):
                if tile.vectorised or tile.loads_per_thread(threads) <= _MOST_PREFETCHED:
                    unfinished.append(warps.load(tile, stage, located(operand, first)))
                else:
                    tile.copy(threads, stage, located(operand, first))
            warps.commit_loads()
            return unfinished

        origin, sizes = (k.settle(corner[0] + top), k.settle(corner[1] + left)), (operands[0].outer, operands[1].outer)

        def add_bias() -> None:
            if result.bias:
                with k.unrolled(acc.thread_columns) as column, acc.rows() as (row, m):
                    place = origin[0] + m, origin[1] + summed.of(k.thread, column)
                    value = result.bias(batch, *(at.minimum(size - 1) for at, size in zip(place, sizes)))
                    acc[row, column] = acc[row, column] + split.eq(0).where(value, 0)

        with k.unrolled(stages - 1) as step:
            for finish in load(step, step):
                finish()
        # Starting from the bias takes no registers. It costs the sums some last bits, which halves do not keep.
        if starts_from_bias := operands[0].array.format.stored.itemsize == 2:
            add_bias()
        ring = k.scratch(k.index_dtype, 2)  # the stages to read and to fill
        ring[0], ring[1] = 0, stages - 1
        with k.loop((end - start + tiles.k - 1) // tiles.k) as step:
            warps.wait_for_loads(stages - 2)
            stage, unfinished = ring[0], load(step + (stages - 1), ring[1])
            warps.multiply(acc, warps.a_from_shared(shared[0], stage, top), b, stage, left if b is shared[1] else 0)
            for finish in unfinished:
                finish()
            ring[0], ring[1] = stage.eq(stages - 1).where(0, stage + 1), stage
        warps.wait_for_loads(0)
        if not starts_from_bias:
            add_bias()
        if summed is not stored:
            warps.permute(acc, stored)
        _store(k, acc, stored, result, (*batch, split), origin, sizes)


def _store(
    k: GpuKernel,
    acc: Accumulator,
    columns: ColumnOrder,
    result: Result,
    leading: Sequence[UOp],
    first: tuple[UOp, UOp],
    sizes: tuple[Index, Index],
) -> None:
    def store(row: UOp, m: UOp, column: UOp, length: int) -> None:
        place = k.settle(first[0] + m), k.settle(first[1] + columns.of(k.thread, column))
        chunk = Chunk(k, (*leading, *result.locate(*place)), length)
        with k.when((place[0] < sizes[0]) & (place[1] < sizes[1])):
            result.array.assign(chunk, lambda step: acc[row, column + step])

    with acc.rows() as (row, m):
        for group in columns.groups:
            length = min(group.chunk, result.chunk)
            with k.unrolled(len(group.thread_columns) // length) as number:
                store(row, m, group.thread_columns.start + number * length, length)


def _by_rows(array: Array, access: Access) -> Operand:
    return Operand(array, access, array.shape[-2], lambda batch, row, at_k: (array.position((*batch, row, at_k)), True))


@fusable(takes_epilogue=True)
def tiled_matmul(
    k: GpuKernel,
    out: Array,
    a: Array,
    b: Array,
    span: UOp,
    *bias: Array,
    tiles: MatmulTiles,
    accesses: tuple[Access, ...],
    chunk: int,
) -> None:
    """`a` times the transpose of `b`, plus a bias of the result's shape."""
    result = Result(out, chunk, lambda *place: place, (lambda batch, *place: bias[0][*batch, *place]) if bias else None)
    _main_loop(
        k, tiles, out.shape[:-2], (_by_rows(a, accesses[0]), _by_rows(b, accesses[1])), a.shape[-1], span, result
    )


class Window(NamedTuple):
    taps: tuple[int, ...]
    stride: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]
    dilation: tuple[int, ...]


@fusable(takes_epilogue=True)
def implicit_gemm(
    k: GpuKernel,
    out: Array,
    weight: Array,
    input: Array,
    span: UOp,
    *bias: Array,
    tiles: MatmulTiles,
    accesses: tuple[Access, ...],
    chunk: int,
    window: Window,
    filters_last: bool,
) -> None:
    """A matmul with one operand that is gathered from the input, which is neither padded nor unfolded in memory.

    `out` is (groups, splits, filters, images, pixels), or has its `filters_last`. `weight` is (groups, filters,
    channels * taps), `input` (groups, images, channels, *sizes) and a bias (groups, filters).
    """
    images, pixels = out.shape[2:4] if filters_last else out.shape[3:]
    channels, *sizes = input.shape[2:]
    out_sizes = [
        (size + (before + after - gap * (taps - 1) - 1)) // step + 1
        for size, taps, step, before, after, gap in zip(sizes, *window, strict=True)
    ]
    # Along each dimension every tap has a bit, so one test tells whether a tap of a window is in the padding.
    first_bits = [sum(window.taps[:dim]) for dim in range(len(window.taps))]

    def of_window(batch: Sequence[UOp], place: UOp) -> tuple[Index, UOp]:
        image, pixel = k.unravel(place, [images, pixels])
        centre = k.unravel(pixel, out_sizes)
        corner = [k.settle(coord * step - pad) for coord, step, pad in zip(centre, window.stride, window.before)]
        outside = UOp.const(0, k.index_dtype)
        for coord, size, taps, gap, bit in zip(corner, sizes, window.taps, window.dilation, first_bits):
            for tap in range(taps):
                outside = outside | ((coord < -tap * gap) | (coord + (tap * gap + 1) > size)).where(1 << bit + tap, 0)
        return input.position((*batch, image, 0, *corner)), outside

    def of_tap(at_k: UOp) -> tuple[UOp, UOp]:
        if tiles.channels_last:
            # CUTLASS's FastDivmod, which is exact while k times the channels fits 32 bits. Only this is in the loop.
            reciprocal = UOp.const(0xFFFFFFFF, dtypes.uint32).alu(Ops.CDIV, k.settle(channels, dtypes.uint32)) + 1
            tap = (at_k.cast(dtypes.uint32).cast(dtypes.uint64) * reciprocal.cast(dtypes.uint64) >> 32).cast(
                k.index_dtype
            )
            taps, channel = list(k.unravel(k.settle(tap), window.taps)), at_k - tap * channels
        else:
            channel, *taps = k.unravel(at_k, [channels, *window.taps])
        position = input.position((0, 0, channel, *map(UOp.mul, taps, window.dilation)))
        bits = sum(UOp.const(1 << bit, k.index_dtype).alu(Ops.SHL, tap & 31) for bit, tap in zip(first_bits, taps))
        return k.settle(position, k.index_dtype), k.settle(bits)

    def locate(batch: Sequence[UOp], place: UOp, at_k: UOp) -> tuple[Index, UOp]:
        (corner, outside), (step, bits) = of_window(batch, place), of_tap(at_k)
        return corner + step, (outside & bits).eq(0)

    def index(m: UOp, n: UOp) -> Sequence[UOp]:
        return (*k.unravel(m, [images, pixels]), n) if filters_last else (m, *k.unravel(n, [images, pixels]))

    filters, patches = _by_rows(weight, accesses[0]), Operand(input, accesses[1], images * pixels, locate)
    result = Result(out, chunk, index, (lambda batch, *place: bias[0][*batch, place[filters_last]]) if bias else None)
    operands = (patches, filters) if filters_last else (filters, patches)
    _main_loop(k, tiles, out.shape[:2], operands, weight.shape[-1], span, result)
