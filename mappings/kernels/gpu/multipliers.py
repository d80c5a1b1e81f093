"""How the warps of a thread block load and multiply tiles: by ordinary arithmetic, or by a matrix instruction."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from tinygrad import UOp, dtypes

from torchless.mappings.kernels.gpu.warps import (
    CHUNK_BYTES,
    Accumulator,
    ColumnOrder,
    Locate,
    SharedTile,
    Values,
    coordinate,
    fragment_size,
    warp_size,
)
from torchless.mappings.language.formats import FORMATS, Format
from torchless.mappings.language.gpu_kernel import GpuKernel, Mma
from torchless.mappings.language.kernel import Index, Memory

_SIMT_ATOM = "234b", "a01"  # as `Mma.c`


def dtype_name(format: Format) -> str:
    return next(name for name, each in FORMATS.items() if each is format)


class Multiplier(ABC):
    """The operand `a` of `multiply` is whatever one of the `a_from` methods returned."""

    reads_single_values = True  # of a tile in shared memory, and so in any order. Otherwise it has `permute`

    def __init__(self, k: Any, threads: int, format: Format, mma: Any) -> None:
        self._k, self._threads, self._format, self._mma = k, threads, format, mma
        self._dtype_name = dtype_name(format)
        self._atom = mma.c if mma else _SIMT_ATOM
        self._row_masks = [1 << int(bit) for bit in self._atom[1] if bit.isdigit()]  # xor: threads with the same rows
        self.warp = k.settle(k.thread // warp_size(mma))

    def accumulator(self, height: int, width: int) -> Accumulator:
        dtype = dtypes.int32 if self._dtype_name == "int8" else self._format.opmath
        return Accumulator(self._k, dtype, self._atom, height, width)

    def larger(self, value: UOp, other: UOp) -> UOp:
        """Either, if one is NaN."""
        return (value > other).where(value, other)

    def exp2(self, value: UOp) -> UOp:
        """A subnormal result may be 0."""
        return self._k.settle(value.exp2())

    def permute(self, acc: Accumulator, order: ColumnOrder) -> None:
        """Exchange sums between threads, from the instruction's order of columns to this one."""
        raise NotImplementedError

    def is_first_in_row(self) -> UOp:
        return (self._k.thread & sum(self._row_masks)).eq(0)

    @abstractmethod
    def a_from_shared(self, tile: SharedTile, stage: Index, first_row: Index) -> Any: ...

    @abstractmethod
    def a_from_values(self, values: Values, tile_k: int) -> Any:
        """16 rows that are used many times, and so kept in registers."""

    @abstractmethod
    def a_from_accumulator(self, acc: Accumulator) -> Any:
        """16 rows of an earlier matmul."""

    @abstractmethod
    def multiply(self, acc: Accumulator, a: Any, b: SharedTile, stage: Index = 0, first_column: Index = 0) -> None: ...

    def _through_shared(self, acc: Accumulator, dtype: Any, convert: Callable[[UOp], UOp]) -> Values:
        """So that each thread can read the whole warp's sums."""
        k, pitch = self._k, acc.width + CHUNK_BYTES // dtype.itemsize
        shared = k.shared_memory(dtype, self._threads // warp_size(self._mma) * acc.height * pitch)
        first = k.settle(self.warp * acc.height)
        with acc.rows() as (row, m), acc.columns() as (column, n):
            shared[(first + m) * pitch + n] = convert(acc[row, column])
        k.barrier()
        return lambda m, n: shared[(first + m) * pitch + n]

    def reduce_rows(self, partial: Memory, count: int, combine: Values) -> None:
        """Combine each of a thread's values with those of the other threads that hold the same rows."""
        k, peers = self._k, [self._k.thread - (self._k.thread & sum(self._row_masks))]
        shared = k.shared_memory(partial.dtype, self._threads * count)
        with k.unrolled(count) as row:
            shared[k.thread * count + row] = partial[row]
        k.barrier()
        for mask in self._row_masks:
            peers += [thread + mask for thread in peers]
        with k.unrolled(count) as row:
            partial[row] = functools.reduce(combine, [shared[thread * count + row] for thread in peers])

    def load(self, tile: SharedTile, stage: Index, locate: Locate) -> Callable[[], None]:
        """Start to fill a stage, with zeros where there is no value. The function that is returned finishes that."""
        return tile.prefetch(self._threads, stage, locate)

    def fill(self, tile: SharedTile, stage: Index, locate: Locate) -> None:
        """`load`, where no work comes between its start and its end. It keeps few values in registers."""
        tile.copy(self._threads, stage, locate)

    def commit_loads(self) -> None:  # noqa: B027
        """End the loads of one stage."""

    def wait_for_loads(self, in_flight: int) -> None:
        """Until the block has filled all but that many of the latest stages, and is done with the one that it read."""
        self._k.barrier()


class Simt(Multiplier):
    """Ordinary multiplications of float32 or float64. `a` is a function of the warp's row and of k."""

    _loads_a = False  # from global memory. Fully unrolled, those loads would be hoisted and spill registers

    def a_from_shared(self, tile: SharedTile, stage: Index, first_row: Index) -> Values:
        return lambda row, at_k: tile.memory[tile.position(stage, first_row + row, at_k)]

    def a_from_values(self, values: Values, tile_k: int) -> Values:
        self._loads_a = True
        return values

    def a_from_accumulator(self, acc: Accumulator) -> Values:
        return self._through_shared(acc, acc.memory.dtype, lambda value: value)

    def multiply(self, acc: Accumulator, a: Values, b: SharedTile, stage: Index = 0, first_column: Index = 0) -> None:
        a_column = self._k.scratch(acc.memory.dtype, acc.thread_rows)
        is_wide = acc.thread_columns > 16  # one step then has loads enough to wait for
        loop = self._k.loop if not self._loads_a else self._k.rolled if is_wide else self._k.plain_loop
        with loop(b.tile_k) as at_k:
            with acc.rows() as (row, m):
                a_column[row] = a(m, at_k)
            with acc.columns() as (column, n):
                b_value = b.memory[b.position(stage, first_column + n, at_k)]
                with acc.rows() as (row, _):
                    acc[row, column] = a_column[row] * b_value + acc[row, column]


Fragments = Callable[[Any, UOp], list[UOp]]


class MatrixCores(Multiplier):
    """Any instruction that tinygrad renders. `a` gives a thread's fragment for a row of atoms and a step along k."""

    def __init__(self, k: Any, threads: int, format: Format, mma: Mma) -> None:
        super().__init__(k, threads, format, mma)
        self._sizes = 1 << len(mma.a[0]), 1 << len(mma.b[0]), 1 << len(mma.a[1])

    def _converted(self, stored: UOp) -> UOp:
        return stored if self._mma.takes == "stored" else self._format.decode(stored, self._k.native_half)

    def _encoded(self, value: UOp) -> UOp:
        return self._format.encode(self._k.settle(value), self._k.native_half)

    def _fragments(self, bits: tuple[str, str], stored: Values) -> Fragments:
        def fragment(atom: UOp, step: UOp) -> list[UOp]:
            outer, first_k, count = atom * (1 << len(bits[0])), step * self._sizes[2], fragment_size("".join(bits))
            places = ([coordinate(axis, self._k.thread, at) for axis in bits] for at in range(count))
            return [self._k.settle(self._converted(stored(outer + line, first_k + at))) for line, at in places]

        return fragment

    def _in_registers(self, a: Fragments, atoms: int, steps: int) -> Fragments:
        k, count = self._k, fragment_size("".join(self._mma.a))
        dtype = self._format.stored if self._mma.takes == "stored" else dtypes.float32
        memory = k.scratch(dtype, atoms * steps * count)
        with k.unrolled(atoms) as atom, k.unrolled(steps) as step:
            for at, value in enumerate(a(atom, step)):
                memory[(atom * steps + step) * count + at] = value
        return lambda atom, step: [memory[(atom * steps + step) * count + at] for at in range(count)]

    def a_from_shared(self, tile: SharedTile, stage: Index, first_row: Index) -> Fragments:
        return self._fragments(self._mma.a, lambda row, at: tile.memory[tile.position(stage, first_row + row, at)])

    def a_from_values(self, values: Values, tile_k: int) -> Fragments:
        a = self._fragments(self._mma.a, lambda row, at: self._encoded(values(row, at)))
        return self._in_registers(a, 16 // self._sizes[0], tile_k // self._sizes[2])

    def a_from_accumulator(self, acc: Accumulator) -> Fragments:
        return self._fragments(self._mma.a, self._through_shared(acc, self._format.stored, self._encoded))

    def multiply(
        self, acc: Accumulator, a: Fragments, b: SharedTile, stage: Index = 0, first_column: Index = 0
    ) -> None:
        k, mma = self._k, self._mma
        names = [self._dtype_name, dtype_name(b.array.format)] if mma.takes == "stored" else ["float32"] * 2
        order = slice(None, None, -1 if mma.is_transposed else 1)
        b_fragments = self._fragments(mma.b, lambda n, at: b.memory[b.position(stage, first_column + n, at)])
        with k.unrolled(b.tile_k // self._sizes[2]) as step:
            a_fragments = self._in_registers(lambda atom, _: a(atom, step), acc.atoms_m, 1)
            with k.unrolled(acc.atoms_n) as n:
                b_fragment = b_fragments(n, step)
                with k.unrolled(acc.atoms_m) as m:
                    slots = [(m * acc.atoms_n + n) * acc.per_atom + at for at in range(acc.per_atom)]
                    operands = [a_fragments(m, 0), b_fragment][order]  # type: ignore[arg-type]
                    sums = k.wmma(self._sizes, mma.threads, names[order], *operands, [acc.memory[at] for at in slots])
                    for slot, value in zip(slots, sums, strict=True):
                        acc.memory[slot] = value


def multiplier(k: GpuKernel, threads: int, format: Format, mma: Mma | None) -> Multiplier:
    return (mma.multiplier or MatrixCores)(k, threads, format, mma) if mma else Simt(k, threads, format, None)
