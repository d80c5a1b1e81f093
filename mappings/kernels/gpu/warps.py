"""How the warps of a work group multiply tiles of matrices, with tensor cores or without.

Either way a warp's result is made of (16, 8) patches, and a thread holds the same four values of each. An operand's
two dimensions are its `depth`, which the product sums over, and its `outer` one.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tinygrad import UOp, dtypes

from torchless.mappings.language.gpu_kernel import GpuKernel, TensorCoreKernel
from torchless.mappings.language.kernel import Array, Index, Memory

WARP = 32
CHUNK_BYTES = 16

Locate = Callable[[UOp, UOp], tuple[Index, UOp]]
"""From a place in a tile (outer, depth) to a position in memory, and whether the operand has a value there."""
Values = Callable[[UOp, UOp], UOp]


class Reading(NamedTuple):
    """How to read an operand. `in_chunks` needs tensor cores, and runs of values that are whole aligned chunks."""

    along_depth: bool  # whether neighbours in memory are neighbours in depth
    in_chunks: bool


def tile_values(outer: int, depth: int, along_depth: bool, itemsize: int) -> int:
    """Each line has a chunk to spare, which avoids bank conflicts in the group's memory."""
    lines, run = (outer, depth) if along_depth else (depth, outer)
    return lines * (run + CHUNK_BYTES // itemsize)


class Tile:
    """Part of an operand in the group's memory, in several `stages`. Tensor `cores` take it as it is stored."""

    def __init__(
        self, k: Any, array: Array, reading: Reading, cores: str | None, outer: int, depth: int, stages: int = 1
    ) -> None:
        dtype = array.format.stored if cores else array.format.computed
        self.depth, self.along_depth = depth, reading.along_depth
        self._k, self._array, self._in_chunks = k, array, reading.in_chunks
        self._lines, self._run = self._oriented(outer, depth)
        self._size = tile_values(outer, depth, reading.along_depth, dtype.itemsize)
        self.memory = k.group_memory(dtype, self._size * stages)

    def _oriented(self, first: Any, second: Any) -> tuple[Any, Any]:
        return (first, second) if self.along_depth else (second, first)

    def position(self, stage: Index, outer: Index, depth: Index) -> Index:
        line, at = self._oriented(outer, depth)
        return stage * self._size + line * (self._size // self._lines) + at

    def fetch(self, threads: int, stage: Index, locate: Locate) -> Callable[[], None]:
        """Start to fill a stage, with zeros where there is no value. The function that is returned finishes that."""
        k, source, format, stored = self._k, self._array.memory, self._array.format, self._array.format.stored
        width = CHUNK_BYTES // stored.itemsize if self._in_chunks else 1
        per_line = self._run // width
        turns = -(-self._lines * per_line // threads)

        @contextlib.contextmanager
        def own_places() -> Iterator[tuple[UOp, UOp, UOp]]:
            with k.unrolled(turns) as turn:
                if threads % per_line:
                    line, at = k.unravel(k.settle(turn * threads + k.thread), [self._lines, per_line])
                else:  # the compiler sees that `at` is the same in every turn
                    line, at = k.thread // per_line + turn * (threads // per_line), k.thread % per_line
                with k.when(line < self._lines) if self._lines * per_line % threads else contextlib.nullcontext():
                    yield (turn, *self._oriented(line, at * width))

        if self._in_chunks:
            with own_places() as (_, outer, depth):
                position, exists = locate(outer, depth)
                to = self.memory, self.position(stage, outer, depth)
                k.start_copy(to, (source, exists.where(position, 0)), exists)
            return lambda: None
        held = k.scratch(stored, turns)
        with own_places() as (turn, outer, depth):
            position, exists = locate(outer, depth)
            held[turn] = exists.where(source[exists.where(position, 0)], 0)

        def finish() -> None:
            with own_places() as (turn, outer, depth):
                value = held[turn] if self.memory.dtype == stored else format.decode(held[turn], k.native_half)
                self.memory[self.position(stage, outer, depth)] = value

        return finish


class Totals:
    """A warp's (16 * down, 8 * across) sums. A thread's own have a `row` below 2 * down, and a `column` below
    2 * across.
    """

    def __init__(self, k: GpuKernel, dtype: Any, down: int, across: int) -> None:
        self.down, self.across, self._k = down, across, k
        self.memory = k.scratch(dtype, down * across * 4)
        with k.unrolled(down * across * 4) as at:
            self.memory[at] = 0

    def _slot(self, row: UOp, column: UOp) -> UOp:
        return (row // 2 * self.across + column // 2) * 4 + row % 2 * 2 + column % 2

    def __getitem__(self, index: tuple[UOp, UOp]) -> UOp:
        return self.memory[self._slot(*index)]

    def __setitem__(self, index: tuple[UOp, UOp], value: UOp) -> None:
        self.memory[self._slot(*index)] = value

    @contextlib.contextmanager
    def rows(self) -> Iterator[tuple[UOp, UOp]]:
        """Each of the thread's rows, and which of the warp's it is."""
        with self._k.unrolled(self.down * 2) as row:
            yield row, row * 8 + self._k.thread % WARP // 4

    @contextlib.contextmanager
    def columns(self) -> Iterator[tuple[UOp, UOp]]:
        with self._k.unrolled(self.across * 2) as column:
            yield column, column // 2 * 8 + self._k.thread % 4 * 2 + column % 2


class Multiplier(ABC):
    """A left operand is whatever `tiled`, `held` or `reused` returned."""

    def __init__(self, k: GpuKernel, threads: int) -> None:
        self._k, self._threads = k, threads

    @abstractmethod
    def tiled(self, tile: Tile, stage: Index, first_row: Index) -> Any: ...

    @abstractmethod
    def held(self, values: Values, depth: int) -> Any:
        """16 rows that are used many times."""

    @abstractmethod
    def reused(self, totals: Totals) -> Any:
        """16 rows of an earlier product."""

    @abstractmethod
    def add_product(
        self, totals: Totals, left: Any, right: Tile, stage: Index = 0, first_column: Index = 0
    ) -> None: ...

    @abstractmethod
    def across_rows(self, parts: Memory, combine: Values) -> None:
        """Combine each of two values with those of the three other threads that share the same two rows."""

    def close_fetches(self) -> None:  # noqa: B027
        """End the fetches of one stage."""

    def await_fetches(self, unfinished: int) -> None:
        """Wait until the whole group has filled all stages but the latest, and has done with what it was reading."""
        self._k.barrier()


class Scalars(Multiplier):
    """Ordinary multiplications of float32 or float64. A left operand is a function of the warp's row and a depth."""

    def tiled(self, tile: Tile, stage: Index, first_row: Index) -> Values:
        return lambda row, depth: tile.memory[tile.position(stage, first_row + row, depth)]

    def held(self, values: Values, depth: int) -> Values:
        return values

    def reused(self, totals: Totals) -> Values:
        k, pitch = self._k, totals.across * 8 + 4
        shared = k.group_memory(totals.memory.dtype, self._threads // 2 * pitch)
        first = k.settle(k.thread // WARP * 16)
        with totals.rows() as (row, down), totals.columns() as (column, along):
            shared[(first + down) * pitch + along] = totals[row, column]
        k.barrier()
        return lambda row, depth: shared[(first + row) * pitch + depth]

    def add_product(self, totals: Totals, left: Values, right: Tile, stage: Index = 0, first_column: Index = 0) -> None:
        k = self._k
        factors = k.scratch(totals.memory.dtype, totals.down * 2)
        with k.loop(right.depth) as depth:
            with totals.rows() as (row, down):
                factors[row] = left(down, depth)
            with totals.columns() as (column, along):
                other = right.memory[right.position(stage, first_column + along, depth)]
                with totals.rows() as (row, _):
                    totals[row, column] = factors[row] * other + totals[row, column]

    def across_rows(self, parts: Memory, combine: Values) -> None:
        k = self._k
        shared = k.group_memory(parts.dtype, self._threads * 2)
        with k.unrolled(2) as row:
            shared[k.thread * 2 + row] = parts[row]
        k.barrier()
        with k.unrolled(2) as row:
            first, second, third, fourth = (shared[(k.thread // 4 * 4 + other) * 2 + row] for other in range(4))
            parts[row] = combine(combine(first, second), combine(third, fourth))


Fragments = Callable[[Index, UOp], tuple[Memory, Index]]


class TensorCores(Multiplier):
    """A left operand gives a fragment for a patch's row, and for a step of 16 in depth."""

    _k: TensorCoreKernel

    def __init__(self, k: Any, threads: int, kind: str) -> None:
        super().__init__(k, threads)
        self._kind = kind

    def _load(self, to: tuple[Memory, Index], tile: Tile, stage: Index, outer: Index, depth: UOp, left: bool) -> None:
        """A (16, 16) square. A left fragment takes its quarters down first, and two right ones take them in depth."""
        thread = self._k.thread
        minor, major, line = thread // 8 % 2 * 8, thread // 16 % 2 * 8, thread % 8
        outer, depth = (outer + minor, depth + major) if left else (outer + major, depth + minor)
        start = tile.position(stage, *((outer + line, depth) if tile.along_depth else (outer, depth + line)))
        self._k.load_squares(to, (tile.memory, start), not tile.along_depth)

    def tiled(self, tile: Tile, stage: Index, first_row: Index) -> Fragments:
        def fragment(patch: Index, step: UOp) -> tuple[Memory, Index]:
            place = self._k.scratch(dtypes.uint32, 4), 0
            self._load(place, tile, stage, first_row + patch * 16, step * 16, left=True)
            return place

        return fragment

    def _paired(self, count: int, pair: Callable[[UOp], tuple[UOp, UOp]]) -> Fragments:
        words = self._k.scratch(dtypes.uint32, count)
        with self._k.unrolled(count) as word:
            words[word] = self._k.pair(self._kind, *pair(word))
        return lambda patch, step: (words, step * 4)

    def held(self, values: Values, depth: int) -> Fragments:
        def pair(word: UOp) -> tuple[UOp, UOp]:
            row, at = word % 2 * 8 + self._k.thread % WARP // 4, word // 2 * 8 + self._k.thread % 4 * 2
            return values(row, at), values(row, at + 1)

        return self._paired(depth // 4, pair)

    def reused(self, totals: Totals) -> Fragments:
        return self._paired(totals.across * 2, lambda word: (totals.memory[word * 2], totals.memory[word * 2 + 1]))

    def add_product(
        self, totals: Totals, left: Fragments, right: Tile, stage: Index = 0, first_column: Index = 0
    ) -> None:
        k = self._k
        columns = k.scratch(dtypes.uint32, totals.across * 2)
        with k.unrolled(right.depth // 16) as step:
            with k.unrolled(totals.across // 2) as two:
                self._load((columns, two * 4), right, stage, first_column + two * 16, step * 16, left=False)
            with k.unrolled(totals.down) as down:
                rows = left(down, step)
                with k.unrolled(totals.across) as along:
                    patch = totals.memory, (down * totals.across + along) * 4
                    k.multiply_fragments(self._kind, patch, rows, (columns, along * 2))

    def across_rows(self, parts: Memory, combine: Values) -> None:
        with self._k.unrolled(2) as row:
            for distance in (1, 2):
                own = parts[row]
                parts[row] = combine(own, self._k.exchange(own, distance))

    def close_fetches(self) -> None:
        self._k.close_copies()

    def await_fetches(self, unfinished: int) -> None:
        self._k.await_copies(unfinished)
        self._k.barrier()


def multiplier(k: GpuKernel, threads: int, cores: str | None) -> Multiplier:
    """`cores` names the operands' dtype if tensor cores are to multiply them."""
    return TensorCores(k, threads, cores) if cores else Scalars(k, threads)
