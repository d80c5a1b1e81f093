"""A few rows times a matrix whose values are computed as they are read, such as a quantised weight."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tinygrad import UOp, dtypes

from torchless.mappings.language.cpu_kernel import CpuKernel
from torchless.mappings.language.fast_rounding import NOT_SMALL, FastRounding
from torchless.mappings.language.formats import FORMATS
from torchless.mappings.language.kernel import Array, Index, Memory
from torchless.mappings.language.pairs import from_parts

SHORT_RUN = 8  # a dimension of columns can be no longer
_MOST_UNROLLED = 8  # registers of weights
_ACCUMULATORS = 4  # registers, which hide the latency of an FMA


def _has_stride(array: Array, stride: int, dim: int = -1) -> bool:
    return isinstance(array.strides[dim], int) and array.strides[dim] == stride


def _along_lanes(k: CpuKernel, array: Array, index: Sequence[Index], width: int) -> Any:
    """The last dimension as a vector, or as the one value that it repeats."""
    format = array.format
    if _has_stride(array, 0) or not array.tensors:
        return array[*index, k.lane_numbers(width)]
    if _has_stride(array, 1) and format.parts == 1:
        places = [(array.memory, array.position((*index, 0)))]
    else:
        places = [(k.scratch(format.stored, width), 0) for _ in range(format.parts)]
        with k.plain_loop(width) as lane:
            for part, (gathered, _) in enumerate(places):
                gathered[lane] = array.memory[array.position((*index, lane)) * format.parts + part]
    return from_parts([k.settle(format.decode(k.values(*place, width), k.native_half)) for place in places])


@contextlib.contextmanager
def _blocks(
    k: CpuKernel, right: Array, runs: Sequence[int], kept: Sequence[bool], most_unrolled: int
) -> Iterator[tuple[UOp, Iterator[tuple[Index, ...]]]]:
    """Loops over a band. Yields a block's number, and the indices in it that the loop's body takes.

    A short dimension that chooses shifts or masks is unrolled or goes outermost, so that those stay in registers.
    """
    choices: list[Sequence[Index]] = [range(size) for size in runs]
    tables = [each for each in right.tensors if _has_stride(each, 0, dim=1)]
    inner = [dim for dim, size in enumerate(runs) if size > SHORT_RUN]
    with contextlib.ExitStack() as nest:
        for dim, size in reversed(list(enumerate(runs))):
            if kept[dim] or size > SHORT_RUN:
                continue
            if size <= most_unrolled:
                most_unrolled //= size
            elif all(_has_stride(each, 0, dim + 2) for each in tables):
                inner.append(dim)
            else:
                choices[dim] = [nest.enter_context(k.plain_loop(size))]
        outer = nest.enter_context(k.plain_loop(right.shape[1]))
        for dim in sorted(inner):
            choices[dim] = [nest.enter_context(k.plain_loop(runs[dim]))]
        yield outer, itertools.product(*choices)


def dequantising_gemv(
    k: CpuKernel,
    out: Array,
    left: Array,
    right: Array,
    *,
    height: int,
    block: tuple[int, ...],
    kept: tuple[bool, ...],
    in_lanes: bool,
) -> None:
    """`right` is (bands of columns, blocks along k, *block), and `kept` marks a block's dimensions of columns.

    `left` is (height, blocks, *block), and `out` is (height, bands, *the kept sizes). A block's sizes are compiled in.
    The last one is a single vector, so steps on bytes take a quarter of the instructions that those on floats do. With
    `in_lanes`, `left` has the values of that dimension in the order of `k.in_lane_quarters`.
    """
    *runs, width = block
    columns = list(itertools.product(*map(range, itertools.compress(runs, kept))))
    lanes = min(width, k.lanes)
    parts = width // lanes
    each = parts if kept[-1] else min(parts, -(-_ACCUMULATORS // (height * len(columns))))
    places = itertools.product(range(height), columns, range(each))
    sums: dict[Any, Any] = {place: k.scratch(dtypes.float32, lanes) for place in places}
    halves, fast = k.scratch(dtypes.uint16), FastRounding(k)

    def read(index: Sequence[Index], is_fast: bool, array: Array) -> Any:
        value = _along_lanes(k, array, index, width)
        if is_fast and array.format is FORMATS["float16"] and _has_stride(array, 0):
            halves[0] = halves[0] | array.memory[array.position((*index, 0))]
            fast.assume_small(value)
        return value

    def add_up(band: UOp, is_fast: bool) -> None:
        for total in sums.values():
            total[0] = k.join([0.0] * lanes)
        with _blocks(k, right, runs, kept, _MOST_UNROLLED // (parts * len(columns)) * is_fast) as (outer, some):
            for run in some:
                index = band, outer, *run
                weights = right.from_tensors(fast if is_fast else k, functools.partial(read, index, is_fast))
                weights = k.settle(weights * k.join([1.0] * width))  # a vector, even if no tensor varies along it
                for part, row in itertools.product(range(parts), range(height)):
                    total = sums[row, tuple(itertools.compress(run, kept)), part % each]
                    position = left.position((row, outer, *run, part * lanes))
                    factor = left.memory[position] if _has_stride(left, 0) else k.vector(left.memory, position, lanes)
                    if in_lanes:
                        weight = k.in_lane_quarters(weights)[part]
                    else:
                        weight = k.shuffle(weights, weights, range(part * lanes, (part + 1) * lanes))
                    total[0] = factor * weight + k.vector(total, 0, lanes)

    def added(totals: Iterable[Memory]) -> UOp:
        return functools.reduce(UOp.__add__, [k.vector(total, 0, lanes) for total in totals])

    with k.parallel([out.shape[1]]) as (band,):
        halves[0] = 0
        add_up(band, is_fast=True)
        if fast.has_split:
            zero = k.total(added(sums.values()) * 0.0)
            with k.when(zero.ne(0) | (halves[0] & NOT_SMALL).ne(0) | (not fast.is_sound)):
                add_up(band, is_fast=False)
        for row, column in itertools.product(range(height), columns):
            totals = [sums[row, column, part] for part in range(each)]
            if not kept[-1]:
                out[row, band, *column] = k.total(added(totals))
                continue
            for part, total in enumerate(totals):
                with k.loop(lanes) as lane:
                    out[row, band, *column, part * lanes + lane] = total[lane]
