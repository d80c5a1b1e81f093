"""Matmuls of a few rows on the CPU, which read the other operand in place."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, cast

from tinygrad import UOp, dtypes

from torchless.mappings.language.cpu_kernel import CpuKernel
from torchless.mappings.language.formats import FORMATS
from torchless.mappings.language.fusable import fusable
from torchless.mappings.language.kernel import Array

WIDEST = 4096  # a tile of `scaled_rows`
_STREAMS = 8


def _vectors(k: CpuKernel, array: Array, start: UOp, in_pairs: bool) -> list[UOp]:
    """With `in_pairs`, a register of bfloat16 gives its even and its odd values, which takes no shuffle."""
    if in_pairs:
        words = k.vector(array.memory, start).bitcast(dtypes.int32)
        return [k.settle(bits.bitcast(dtypes.float32)) for bits in (words << 16, words & -0x10000)]
    return [k.settle(array.format.decode(k.values(array.memory, start, k.lanes), k.native_half))]


@fusable(any_batch=(1, 2), takes_epilogue=True)
def dot_blocks(k: CpuKernel, out: Array, left: Array, right: Array, *, height: int, width: int, apart: bool) -> None:
    """For some rows times a transposed matrix on the CPU, computed in float32: the case of generating text.

    Both operands have a stride of 1 along the sum, so neither is copied. A block of sums stays in registers. If its
    columns lie far `apart`, each is part of a long stream, which memory delivers twice as fast as short ones.
    """
    (*batch_shape, rows, columns), size_k, lanes = out.shape, left.shape[-1], k.lanes
    in_pairs = left.format is right.format is FORMATS["bfloat16"]
    parts, blocks = 1 + in_pairs, (columns + width - 1) // width
    chains = parts if height == 1 else 1  # of FMAs for each sum, as far as there are registers
    places = range(0, height * width * chains * lanes, chains * lanes)
    with k.parallel([*batch_shape, blocks]) as (*batch, across), k.loop((rows + height - 1) // height) as down:
        some_rows = [k.settle((down * height + at).minimum(rows - 1)) for at in range(height)]
        wanted = [across + at * blocks if apart else across * width + at for at in range(width)]
        some_columns = [k.settle((column < columns).where(column, wanted[0])) for column in wanted]
        firsts = [k.settle(left.position((*batch, row, 0)), k.index_dtype) for row in some_rows]
        seconds = [k.settle(right.position((*batch, 0, column)), k.index_dtype) for column in some_columns]
        whole = k.settle(size_k // (parts * lanes))
        accumulators = k.scratch(dtypes.float32, places.stop)
        for place in range(0, places.stop, lanes):
            accumulators[place] = k.join([0.0] * lanes)
        with k.loop(whole) as step:
            start = k.settle(step * (parts * lanes))
            values = [_vectors(k, left, k.settle(first + start), in_pairs) for first in firsts]
            for across_block, second in enumerate(seconds):
                if height > 2:  # the arithmetic pauses the streams
                    k.prefetch(right.memory, second + start + right.strides[-1] * (1 if apart else width))
                weights = _vectors(k, right, k.settle(second + start), in_pairs)
                for down_block, part in itertools.product(range(height), range(parts)):
                    place = places[down_block * width + across_block] + part % chains * lanes
                    accumulators[place] = values[down_block][part] * weights[part] + k.vector(accumulators, place)
        totals = k.scratch(dtypes.float32, len(places))
        for at, place in enumerate(places):
            totals[at] = k.total(k.vector(accumulators, place, chains * lanes))
        results = list(enumerate(itertools.product(some_rows, some_columns)))
        with k.loop(size_k - whole * (parts * lanes)) as step:
            last = whole * (parts * lanes) + step
            for at, (row, column) in results:
                totals[at] = left[*batch, row, last] * right[*batch, last, column] + totals[at]
        for at, (row, column) in results:
            out[*batch, row, column] = totals[at]


class _ByGroup:
    """An array whose first dimension is reached through the group of a row."""

    def __init__(self, array: Array, group_of: Callable[[UOp], UOp]) -> None:
        self._array, self._group_of = array, group_of
        self.shape, self.strides, self.format, self.memory = array.shape, array.strides, array.format, array.memory

    def position(self, index: Any) -> Any:
        return self._array.position((self._group_of(index[0]).minimum(self.shape[0] - 1), *index[1:]))

    def __getitem__(self, index: Any) -> Any:
        return self._array[self._group_of(index[0]).minimum(self.shape[0] - 1), *index[1:]]


class _ZeroAfterGroups:
    def __init__(self, array: Array, is_grouped: Callable[[UOp], UOp]) -> None:
        self._array, self._is_grouped, self.shape = array, is_grouped, array.shape

    def __setitem__(self, index: Any, value: UOp) -> None:
        self._array[index] = self._is_grouped(index[0]).where(value, 0)


def grouped_dots(k: CpuKernel, out: Array, left: Array, right: Array, ends: Array) -> None:
    """`dot_blocks` for a batch of single rows. Each takes the matrix of the first group that `ends` after it."""

    @functools.cache
    def group_of(row: UOp) -> UOp:
        passed = k.fold(
            "sum", dtypes.int32, ends.shape, lambda at: (ends[at] <= row.cast(dtypes.int32)).cast(dtypes.int32)
        )
        return k.settle(passed, k.index_dtype)

    results: Any = _ZeroAfterGroups(out, lambda row: group_of(row) < right.shape[0])
    dot_blocks(k, results, left, cast(Array, _ByGroup(right, group_of)), height=1, width=4, apart=True)


@fusable(any_batch=(1, 2), takes_epilogue=True)
def scaled_rows(k: CpuKernel, out: Array, left: Array, right: Array, width: UOp) -> None:
    """Adds up multiples of the rows of `right`, which suits a row or two times a matrix that is stored by rows."""
    with k.tiles(out.shape, width) as ((*batch, row), start, count):
        totals, size_k = k.scratch(out.format.opmath, WIDEST), k.settle(left.shape[-1], k.index_dtype)

        def add(steps: Sequence[UOp]) -> None:
            factors = [left[*batch, row, step] for step in steps]
            with k.loop(count) as column:
                total = totals[column]
                for step, factor in zip(steps, factors, strict=True):
                    total = factor * right[*batch, step, start + column] + total
                totals[column] = total

        with k.loop(count) as column:
            totals[column] = 0
        # Memory serves several streams at once faster than one.
        whole = k.settle(size_k // _STREAMS)
        with k.loop(whole) as step:
            add([k.settle(step + whole * stream) for stream in range(_STREAMS)])
        with k.loop(size_k - whole * _STREAMS) as step:
            add([k.settle(whole * _STREAMS + step)])
        with k.loop(count) as column:
            out[*batch, row, start + column] = totals[column]
