"""Reads and writes at positions that tensors hold.

The indexed tensor arrives with the index tensors' dimensions first and one more dimension for each index tensor. An
index out of range is never followed: it goes into `fault`, as (1, the index, the size).
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tinygrad import UOp, dtypes

from torchless.mappings.language.cpu_kernel import CpuKernel
from torchless.mappings.language.declare import pointwise
from torchless.mappings.language.fusable import fusable, interleaving
from torchless.mappings.language.gpu_kernel import GpuKernel
from torchless.mappings.language.kernel import Array, Index, Kernel
from torchless.mappings.language.pairs import Value, from_parts, parts

_READ_TILE, _WRITE_TILE = 4096, 256
_COMBINE: dict[str, Callable[..., Value]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "amax": UOp.maximum,
    "amin": lambda old, new: ((old < new) | old.ne(old)).where(old, new),
}


def _is_zero(stride: Index) -> bool:
    return isinstance(stride, int) and stride == 0


@contextlib.contextmanager
def _located(
    k: Kernel, at: tuple[Index, ...], tensor: Array, fault: Array, indices: Sequence[Array], wraps: bool
) -> Iterator[list[UOp]]:
    """Gives the positions that `indices` hold at `at`, to a block that runs only if all are in range."""
    places, checks = [], []
    for index, size in zip(indices, tensor.shape[len(at) :], strict=True):
        given, limit = k.settle(index[at], dtypes.int64), k.settle(size, dtypes.int64)
        place = k.settle((given < 0).where(given + limit, given) if wraps else given)
        checks.append(k.settle((place > -1) & (place < limit)))
        places.append(k.settle(place, k.index_dtype))
        with k.when(checks[-1].logical_not()):
            fault.memory[0], fault.memory[1], fault.memory[2] = 1, given, limit
    with k.when(functools.reduce(operator.and_, checks)):
        yield places


@contextlib.contextmanager
def _along_run(
    k: Kernel, count: Index, same_for_all: bool, locate: Callable[[Index], contextlib.AbstractContextManager[list[UOp]]]
) -> Iterator[tuple[UOp, list[UOp]]]:
    """Loops over a run. A whole row is located once, which leaves a loop that the CPU vectorises."""
    if same_for_all:
        with locate(0) as places, k.loop(count) as step:
            yield step, places
    else:
        with k.loop(count) as step, locate(step) as places:
            yield step, places


def look_up_bytes(k: Kernel, out: Array, table: Array, codes: Array) -> None:
    """The table has an entry for every byte, so there is no fault to report."""
    with k.elements(out.shape) as index:
        out[index] = table[k.settle(codes[index], k.index_dtype)]


@fusable(outputs=2)
def gather(k: Kernel, out: Array, fault: Array, source: Array, *indices: Array, wraps: bool) -> None:
    rows = all(_is_zero(index.strides[-1]) for index in indices)
    with k.tiles(out.shape, _READ_TILE) as (outer, start, count):

        def locate(step: Index) -> contextlib.AbstractContextManager[list[UOp]]:
            return _located(k, (*outer, start + step), source, fault, indices, wraps)

        with _along_run(k, count, rows, locate) as (step, places):
            out[*outer, start + step] = source[*outer, start + step, *places]


@fusable(outputs=2)
def scatter(
    k: Kernel, target: Array, fault: Array, values: Array, owners: Index, *indices: Array, kind: str, wraps: bool
) -> None:
    """Writes that may meet are made by one thread, in order, so none needs to be atomic.

    On a GPU, `owners` threads (a power of two) read the same indices, and each keeps those that end in its number.
    """
    may_meet = [_is_zero(stride) for stride in target.strides[: len(values.shape)]]
    apart = [size for size, meets in zip(values.shape, may_meet, strict=True) if not meets]
    in_order = [size for size, meets in zip(values.shape, may_meet, strict=True) if meets]
    rows = not may_meet[-1] and all(_is_zero(index.strides[-1]) for index in indices)
    width = 1 if may_meet[-1] else _WRITE_TILE
    with k.tiles([owners, *(apart or [1])], width) as ((owner, *outer), start, count), k.loops(in_order) as ordered:

        def at(step: Index) -> tuple[Index, ...]:
            supplies = iter((*outer, start + step)), iter(ordered)
            return tuple(next(supplies[meets]) for meets in may_meet)

        def locate(step: Index) -> contextlib.AbstractContextManager[list[UOp]]:
            return _located(k, at(step), target, fault, indices, wraps)

        with _along_run(k, 1 if width == 1 else count, rows, locate) as (step, places):
            is_mine = (functools.reduce(operator.add, places) & (owners - 1)).eq(owner)
            with k.when(is_mine) if k.on_gpu else contextlib.nullcontext():
                place, value = (*at(step), *places), values[at(step)]
                target[place] = value if kind == "assign" else _COMBINE[kind](target[place], value)


@fusable(outputs=2)
def scatter_at_once(k: Kernel, target: Array, fault: Array, values: Array, *indices: Array, wraps: bool) -> None:
    """Where writes meet, any one of them stays."""
    with k.parallel(values.shape) as at, _located(k, at, target, fault, indices, wraps) as places:
        target[*at, *places] = values[at]


def add_at_once(k: GpuKernel, target: Array, fault: Array, values: Array, *indices: Array, wraps: bool) -> None:
    """Sums that meet are made in any order."""
    with k.parallel(values.shape) as at, _located(k, at, target, fault, indices, wraps) as places:
        k.add_atomically(target.memory, target.position((*at, *places)), values[at])


@pointwise(kinds="bifc", masks=("mask",))
def kept(mask: UOp, input: Value) -> Value:
    return from_parts([mask.where(part, part.const_like(0)) for part in parts(input)])


def _flip_pixels(k: CpuKernel, out: Array, source: Array, dims: tuple[int, ...]) -> None:
    """Reverses rows of pixels by shuffles, which LLVM does not find."""
    width, channels, group = out.shape[-2], int(out.shape[-1]), 16 // out.memory.dtype.itemsize
    picks = [pixel * channels + at for pixel in reversed(range(group)) for at in range(channels)]
    with k.tiles(out.shape[:-1], _READ_TILE) as (outer, start, count):
        row = [out.shape[dim] - 1 - at if dim in dims else at for dim, at in enumerate(outer)]
        with k.plain_loop(count // group) as number:
            first = k.settle(start + number * group)
            values = k.values(source.memory, source.position((*row, -first - group + width, 0)), len(picks))
            k.store_vector(out.memory, out.position((*outer, first, 0)), k.shuffle(values, values, picks))
        with k.plain_loop(count % group) as number:
            last = k.settle(start + count - 1 - number)
            for at in range(channels):
                out[*outer, last, at] = source[*row, -last - 1 + width, at]


@interleaving
def flip(k: Any, out: Array, source: Array, *, dims: tuple[int, ...]) -> None:
    """`out` is contiguous."""
    rank, known = len(out.shape), [each for each in (out.shape[-1], *source.strides[-2:]) if isinstance(each, int)]
    has_pixels = (
        len(known) == 3 and known[0] == known[1] and known[2] == 1 and rank - 2 in dims and rank - 1 not in dims
    )
    if has_pixels and not k.on_gpu and out.memory.dtype.itemsize < 8:
        return _flip_pixels(k, out, source, dims)
    with k.elements(out.shape) as index:
        out[index] = source[tuple(out.shape[dim] - 1 - at if dim in dims else at for dim, at in enumerate(index))]


def fill_runs(k: Kernel, out: Array, lengths: Array, ends: Array) -> None:
    """Each run's number, in all of its places. Ends that have overflowed lead nowhere outside."""
    with k.tiles(ends.shape, _READ_TILE) as (_, first, count), k.loop(count) as step:
        run = k.settle(first + step)
        end = k.settle(ends[run].maximum(0).minimum(k.settle(out.shape[0], dtypes.int64)))
        with k.loop(k.settle(end.minimum(lengths[run].cast(dtypes.int64)), k.index_dtype)) as back:
            out[k.settle(end, k.index_dtype) - 1 - back] = run.cast(out.format.opmath)


def count_bins(k: Kernel, counts: Array, bins: Array) -> None:
    """On one thread. A bin that `counts` lacks is passed over."""
    with k.parallel([1]):
        with k.loop(counts.shape[0]) as at:
            counts[at] = UOp.const(0, dtypes.int64)
        with k.loop(bins.shape[0]) as at:
            place = k.settle(bins[at], k.index_dtype)
            with k.when((place > -1) & (place < counts.shape[0])):
                counts[place] = counts[place] + 1


def count_true(k: Kernel, counts: Array, mask: Array, length: Index) -> None:
    """How many are true in each block of `length`."""
    with k.parallel(counts.shape) as (block,):
        size = (mask.shape[0] - block * length).minimum(length)
        counts[block] = k.fold("sum", dtypes.int64, [size], lambda step: mask[block * length + step])


def list_true(k: Kernel, out: Array, mask: Array, starts: Array, length: Index, *shape: Index) -> None:
    """The coordinates in `shape` of a flat mask's true values. Each block's go in the rows from its start on."""
    with k.parallel(starts.shape) as (block,):
        row, start = k.scratch(k.index_dtype), block * length
        row[0], size = starts[block], (mask.shape[0] - start).minimum(length)
        # Outside code may have changed the mask since it was counted.
        with k.loop(size) as step, k.when(mask[start + step]), k.when(row[0] < out.shape[0]):
            position = start + step
            for dim in range(len(shape) - 1, 0, -1):
                out[row[0], dim], position = position % shape[dim], position // shape[dim]
            out[row[0], 0] = position
            row[0] = row[0] + 1


def move_true(
    k: Kernel, out: Array, source: Array, mask: Array, starts: Array, rows: UOp, length: Index, *, puts: bool
) -> None:
    """`list_true`, with the rows of `source` in place of their coordinates, or if it `puts`, the reverse.

    Only the first `rows` of the compact array exist.
    """
    with k.parallel(starts.shape) as (block,):
        row, start = k.scratch(k.index_dtype), block * length
        row[0], size = starts[block], (mask.shape[0] - start).minimum(length)
        with k.loop(size) as step, k.when(mask[start + step]), k.when(row[0] < rows):
            written, read = (start + step, row[0]) if puts else (row[0], start + step)
            with k.short_loop(source.shape[1]) as at:
                out[written, at] = source[read, at]
            row[0] = row[0] + 1
