"""Tiles of the operands in shared memory, and the accumulators that warps hold in registers.

An operand's two dimensions are `k`, which the matmul sums over, and its `outer` one: m or n. An *atom*, as in CuTe, is
the part of a matrix that one matrix instruction takes.
"""

import contextlib
import copy
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tinygrad import UOp, dtypes

from torchless.mappings.language.formats import unpacked
from torchless.mappings.language.gpu_kernel import GpuKernel, Mma
from torchless.mappings.language.kernel import Array, Index

WARP = 32
CHUNK_BYTES = 16  # of the widest load or store

Locate = Callable[[UOp, UOp], tuple[Index, UOp]]
"""From a place in a tile (outer, k) to a position in global memory, and whether the operand has a value there."""
Values = Callable[[UOp, UOp], UOp]


class Access(NamedTuple):
    """How an operand is loaded from global memory."""

    k_major: bool  # whether neighbours in memory are neighbours along k
    vectorised: bool  # whether it is made of whole aligned chunks in that direction


def warp_size(mma: Mma | None) -> int:
    return mma.threads if mma else WARP


def fragment_size(bits: str) -> int:
    """How many values of a coordinate one thread holds."""
    return 1 << sum(map(str.isalpha, bits))


def coordinate(bits: str, thread: UOp, number: Index) -> Any:
    """Where the value of that `number` in a thread's fragment is, as `Mma` spells it."""
    total: Any = 0
    for _, neighbours in itertools.groupby(enumerate(bits), lambda bit: ord(bit[1]) - bit[0]):
        (place, first), *others = neighbours
        source, lowest = (thread, int(first)) if first.isdigit() else (number, ord(first) - ord("a"))
        total = total + source // (1 << lowest) % (2 << len(others)) * (1 << place)
    return total


class SharedTile:
    """Part of an operand in shared memory, in several `stages`. A matrix instruction takes it as it is stored."""

    def __init__(
        self,
        k: Any,
        array: Array,
        access: Access,
        mma: Mma | None,
        outer: int,
        tile_k: int,
        stages: int = 1,
        swizzled: bool = False,
    ) -> None:
        """Eight neighbouring lines have a chunk in different banks: each is padded, or if `swizzled` permuted."""
        dtype = array.format.stored if mma else array.format.opmath
        self._k, self.array, self.tile_k, (self.k_major, self.vectorised) = k, array, tile_k, access
        self._lines, self._run = self._oriented(outer, tile_k)
        self._chunk = CHUNK_BYTES // dtype.itemsize
        self._order: Callable[[Any], Any] = lambda outer: outer
        self._pitch = self._run if swizzled else self._run + self._chunk
        self._swizzle = math.gcd(self._run // self._chunk, 8) if swizzled else 1  # chunks that change places
        self.width = CHUNK_BYTES // array.format.stored.itemsize if self.vectorised else 1  # of a load
        self.memory = k.shared_memory(dtype, self._lines * self._pitch * stages)

    def transposed(self) -> "SharedTile":
        """The same memory, for a matmul that sums over the other dimension."""
        other = copy.copy(self)
        other.k_major, other.tile_k = not self.k_major, self._lines if self.k_major else self._run
        return other

    def reordered(self, order: Callable[[UOp], UOp]) -> "SharedTile":
        """The same memory, for reading `order(outer)` in place of `outer`."""
        other = copy.copy(self)
        other._order = order
        return other

    def _oriented(self, first: Any, second: Any) -> tuple[Any, Any]:
        return (first, second) if self.k_major else (second, first)

    def position(self, stage: Index, outer: Index, at_k: Index, skipped: Index = 0) -> Index:
        """`skipped` lines, a multiple of 8, leave the swizzle as it is. Given apart, they cost no register."""
        line, at = self._oriented(self._order(outer), at_k)
        if self._swizzle > 1:
            mask = (UOp.const(0, self._k.index_dtype) + line & 7) >> (8 // self._swizzle).bit_length() - 1
            at = UOp.const(0, self._k.index_dtype) + at
            at = (at & -self._chunk ^ mask * self._chunk) + (at & self._chunk - 1)
        return stage * (self._lines * self._pitch) + (line * self._pitch + at) + skipped * self._pitch

    def loads_per_thread(self, threads: int) -> int:
        return -(-self._lines * self._run // self.width // threads)

    @contextlib.contextmanager
    def loads(self, threads: int, some: tuple[Index, int] | None = None) -> Iterator[tuple[UOp, UOp, UOp]]:
        """Each of this thread's loads for one stage, or `some` (first, count): its number, and its start (outer, k)."""
        (first, count), k, per_line = some or (0, self.loads_per_thread(threads)), self._k, self._run // self.width
        with k.unrolled(count) as number:
            load = first + number if some else number
            if threads % per_line:
                line, at = k.unravel(k.settle(load * threads + k.thread), [self._lines, per_line])
            else:  # the compiler sees that `at` is the same for every load
                line, at = k.thread // per_line + load * (threads // per_line), k.thread % per_line
            with k.when(line < self._lines) if self._lines * per_line % threads else contextlib.nullcontext():
                yield (number, *self._oriented(line, at * self.width))

    def prefetch(self, threads: int, stage: Index, locate: Locate, some: Any = None) -> Callable[[], None]:
        """Load a stage into registers, with zeros where there is no value. The function that is returned stores it."""
        k, source, words = self._k, self.array.memory, CHUNK_BYTES // 4 if self.vectorised else 1
        dtype = dtypes.uint32 if self.vectorised else self.array.format.stored
        registers = k.scratch(dtype, (some[1] if some else self.loads_per_thread(threads)) * words)
        with self.loads(threads, some) as (load, outer, at_k):
            position, exists = locate(outer, at_k)
            position = exists.where(position, 0)
            for word, value in enumerate(k.load_words(source, position, words) if words > 1 else [source[position]]):
                registers[load * words + word] = exists.where(value, 0)

        def store() -> None:
            with self.loads(threads, some) as (load, outer, at_k):
                self._store(self.position(stage, outer, at_k), [registers[load * words + at] for at in range(words)])

        return store

    def copy(self, threads: int, stage: Index, locate: Locate) -> None:
        """Fill a stage a few loads at a time, where all of them would not fit the registers."""
        loads = self.loads_per_thread(threads)
        if (count := max(count for count in range(1, 9) if not loads % count)) == loads:
            return self.prefetch(threads, stage, locate)()
        with self._k.rolled(loads // count) as group:
            self.prefetch(threads, stage, locate, (group * count, count))()

    def _store(self, position: Index, loaded: list[UOp]) -> None:
        format = self.array.format
        if self.memory.dtype != format.stored:
            for at, value in enumerate(unpacked(loaded, format.stored) if self.vectorised else loaded):
                self.memory[position + at] = format.decode(value, self._k.native_half)
        elif self.vectorised:
            self._k.store_words(self.memory, position, loaded)
        else:
            self.memory[position] = loaded[0]


class ColumnGroup(NamedTuple):
    """A power of two of a warp's columns. Their bits are spelt as in `Mma`, and continue into the next atoms."""

    first: int
    natural: str  # as the instruction gives them
    bits: str  # once permuted
    swaps: list[tuple[int, int]]  # which lead there: masks of a bit of the thread, and of a bit of its column

    @property
    def chunk(self) -> int:
        return fragment_size("".join(itertools.takewhile(str.isalpha, self.bits)))

    @property
    def thread_columns(self) -> range:
        count = fragment_size(self.bits)
        return range(first := self.first * count >> len(self.bits), first + count)


class ColumnOrder:
    """Which columns of the result an accumulator holds. An instruction gives a thread few neighbours, so the columns
    are permuted until it has the `wanted` number of them, and can store those at once.
    """

    def __init__(self, atom: str, width: int, wanted: int) -> None:
        self._width, self.groups = width, list[ColumnGroup]()
        for size in (bit for bit in reversed(range(width.bit_length())) if width >> bit & 1):
            natural = bits = (atom + "abcdefgh"[sum(map(str.isalpha, atom)) :])[:size]
            swaps = []
            for at, letter in enumerate([*filter(str.isalpha, natural)][: wanted.bit_length() - 1]):
                if (digit := bits[at]) != letter:
                    swaps.append((1 << int(digit), 1 << at))
                    bits = bits.translate(str.maketrans(digit + letter, letter + digit))
            self.groups.append(ColumnGroup(width & -(2 << size), natural, bits, swaps))

    def of_line(self, line: UOp) -> UOp:
        """The column of `b` that the instruction must take in place of this one."""
        if not any(group.swaps for group in self.groups):
            return line
        moved = inside = line % self._width & 0xFF  # the mask spares the divisions below their handling of signs
        for first, natural, bits, _ in self.groups:
            sources = "".join(str(natural.index(bit)) for bit in bits)
            here = first + coordinate(sources, inside, 0)
            moved = (inside < first).where(moved, here) if first else here
        return line - inside + moved

    def of(self, thread: UOp, column: UOp) -> UOp:
        """Which of the warp's columns one of the thread's is."""
        found: Any = None
        for group in self.groups:
            here = group.first + coordinate(group.bits, thread, column)
            found = here if found is None else (column < group.thread_columns.start).where(found, here)
        return found


class Accumulator:
    """A warp's (height, width) sums, in `atoms_m` by `atoms_n` atoms. A thread indexes its own by (row, column)."""

    def __init__(self, k: GpuKernel, dtype: Any, atom: tuple[str, str], height: int, width: int) -> None:
        self.height, self.width, self._k, self.atom = height, width, k, atom
        self.atoms_m, self.atoms_n = height >> len(atom[0]), width >> len(atom[1])
        self._rows, self._columns = map(fragment_size, atom)  # of a thread, in one atom
        self.thread_rows, self.per_atom = self.atoms_m * self._rows, self._rows * self._columns
        self.thread_columns = self.atoms_n * self._columns
        self.memory = k.scratch(dtype, self.atoms_m * self.atoms_n * self.per_atom)
        with k.unrolled(self.atoms_m * self.atoms_n * self.per_atom) as at:
            self.memory[at] = 0

    def _slot(self, row: UOp, column: UOp) -> UOp:
        atom = row // self._rows * self.atoms_n + column // self._columns
        return atom * self.per_atom + row % self._rows * self._columns + column % self._columns

    def __getitem__(self, index: tuple[UOp, UOp]) -> UOp:
        return self.memory[self._slot(*index)]

    def __setitem__(self, index: tuple[UOp, UOp], value: UOp) -> None:
        self.memory[self._slot(*index)] = value

    @contextlib.contextmanager
    def rows(self) -> Iterator[tuple[UOp, UOp]]:
        """Each of the thread's rows, and which of the warp's it is."""
        bits = self.atom[0]
        with self._k.unrolled(self.thread_rows) as row:
            inside = coordinate(bits, self._k.thread, row % self._rows * self._columns)
            yield row, row // self._rows * (1 << len(bits)) + inside

    @contextlib.contextmanager
    def columns(self) -> Iterator[tuple[UOp, UOp]]:
        bits = self.atom[1]
        with self._k.unrolled(self.thread_columns) as column:
            yield column, column // self._columns * (1 << len(bits)) + coordinate(bits, self._k.thread, column)
