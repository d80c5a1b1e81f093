"""NVIDIA's tensor cores from sm_80 on: `mma.sync` on fragments from `ldmatrix`, and stages that `cp.async` fills."""

from collections.abc import Callable
from typing import Protocol

from tinygrad import UOp, dtypes

from torchless.mappings.kernels.gpu.multipliers import MatrixCores, Multiplier, dtype_name
from torchless.mappings.kernels.gpu.warps import (
    CHUNK_BYTES,
    WARP,
    Accumulator,
    ColumnOrder,
    Locate,
    SharedTile,
    Values,
)
from torchless.mappings.language.gpu_kernel import GpuKernel
from torchless.mappings.language.kernel import Index, Memory

Place = tuple[Memory, Index]
Fragments = Callable[[Index, UOp], Place]


class TensorCoreKernel(GpuKernel, Protocol):
    """PTX's instructions of these names. Fragments are laid out for `mma.m16n8k16`, or for bytes `m16n8k32`."""

    def mma_sync(self, c: Place, a: Place, b: Place, a_dtype: str, b_dtype: str) -> None: ...
    def ldmatrix(self, fragments: Place, row: Place, transposed: bool) -> None:
        """Four 8x8 matrices from shared memory. Each thread names one of their 32 rows."""

    def cvt_pair(self, dtype: str, low: UOp, high: UOp) -> UOp: ...
    def shfl_xor(self, value: UOp, mask: int) -> UOp: ...
    def max_f32(self, value: UOp, other: UOp) -> UOp: ...
    def ex2_approx_ftz(self, value: UOp) -> UOp: ...
    def cp_async(self, to: Place, source: Place, wanted: UOp) -> None:
        """16 aligned bytes, or zeros, for which the source is not read and may lie anywhere."""

    def commit_group(self) -> None: ...
    def wait_group(self, in_flight: int) -> None: ...


class _Ampere(Multiplier):
    _k: TensorCoreKernel

    def load(self, tile: SharedTile, stage: Index, locate: Locate) -> Callable[[], None]:
        if not tile.vectorised:
            return super().load(tile, stage, locate)
        with tile.loads(self._threads) as (_, outer, at_k):
            position, exists = locate(outer, at_k)
            to = tile.memory, tile.position(stage, outer, at_k)
            self._k.cp_async(to, (tile.array.memory, position), exists)
        return lambda: None

    def fill(self, tile: SharedTile, stage: Index, locate: Locate) -> None:
        (self.load if tile.vectorised else super().fill)(tile, stage, locate)

    def larger(self, value: UOp, other: UOp) -> UOp:
        return self._k.max_f32(value, other)

    def exp2(self, value: UOp) -> UOp:
        return self._k.ex2_approx_ftz(value)

    def commit_loads(self) -> None:
        self._k.commit_group()

    def wait_for_loads(self, in_flight: int) -> None:
        self._k.wait_group(in_flight)
        self._k.barrier()

    def reduce_rows(self, partial: Memory, count: int, combine: Values) -> None:
        with self._k.unrolled(count) as row:
            for mask in self._row_masks:
                value = partial[row]
                partial[row] = combine(value, self._k.shfl_xor(value, mask))


class Tf32Cores(_Ampere, MatrixCores):
    def _converted(self, stored: UOp) -> UOp:
        """Rounded, since the instruction would cut the last 13 bits off."""
        rounded = ((stored.bitcast(dtypes.uint32) + 0x1000) & 0xFFFFE000).bitcast(dtypes.float32)
        return stored.isnan().where(stored, rounded)


class TensorCores(_Ampere):
    """For float16 and bfloat16. `a` gives a fragment for a row of atoms, and for a step of two chunks along k."""

    reads_single_values = False

    def permute(self, acc: Accumulator, order: ColumnOrder) -> None:
        k = self._k
        for group in order.groups:
            for thread_bit, column_bit in group.swaps:
                is_upper = k.settle((k.thread & thread_bit).ne(0))
                with acc.rows() as (row, _), k.unrolled(len(group.thread_columns) // 2) as pair:
                    column = group.thread_columns.start + pair + (pair & -column_bit)
                    low, high = acc[row, column], acc[row, column + column_bit]
                    received = k.shfl_xor(is_upper.where(low, high), thread_bit)
                    acc[row, column] = is_upper.where(received, low)
                    acc[row, column + column_bit] = is_upper.where(high, received)

    @property
    def _step(self) -> int:
        return 2 * CHUNK_BYTES // self._format.stored.itemsize

    def _mma_sync(self, c: Place, a: Place, b: Place, b_dtype: str) -> None:
        self._k.mma_sync(c, a, b, self._dtype_name, b_dtype)

    def _ldmatrix(self, to: Place, tile: SharedTile, stage: Index, outer: Index, at_k: UOp, is_a: bool) -> None:
        """16 lines of two chunks. `a` takes the quarters along m first, and two fragments of `b` along k first."""
        thread = self._k.thread
        minor, major, row = thread // 8 % 2 * 8, thread // 16 % 2 * 8, thread % 8
        down, along = (minor, major) if is_a else (major, minor)
        if tile.k_major:
            start = tile.position(stage, down + row, at_k + along * (self._step // 16), skipped=outer)
        else:
            start = tile.position(stage, outer + down, along + row, skipped=at_k)
        self._k.ldmatrix(to, (tile.memory, start), not tile.k_major)

    def a_from_shared(self, tile: SharedTile, stage: Index, first_row: Index) -> Fragments:
        def fragment(atom: Index, step: UOp) -> Place:
            place = self._k.scratch(dtypes.uint32, 4), 0
            self._ldmatrix(place, tile, stage, first_row + atom * 16, step * self._step, is_a=True)
            return place

        return fragment

    def _packed(self, count: int, pair: Callable[[UOp], tuple[UOp, UOp]]) -> Fragments:
        words = self._k.scratch(dtypes.uint32, count)
        with self._k.unrolled(count) as word:
            words[word] = self._k.cvt_pair(self._dtype_name, *pair(word))
        return lambda atom, step: (words, step * 4)

    def a_from_values(self, values: Values, tile_k: int) -> Fragments:
        def pair(word: UOp) -> tuple[UOp, UOp]:
            row, at = word % 2 * 8 + self._k.thread % WARP // 4, word // 2 * 8 + self._k.thread % 4 * 2
            return values(row, at), values(row, at + 1)

        return self._packed(tile_k // 4, pair)

    def a_from_accumulator(self, acc: Accumulator) -> Fragments:
        return self._packed(acc.atoms_n * 2, lambda word: (acc.memory[word * 2], acc.memory[word * 2 + 1]))

    def multiply(
        self, acc: Accumulator, a: Fragments, b: SharedTile, stage: Index = 0, first_column: Index = 0
    ) -> None:
        k, b_fragments = self._k, self._k.scratch(dtypes.uint32, acc.atoms_n * 2)
        with k.unrolled(b.tile_k // self._step) as step:
            with k.unrolled(acc.atoms_n // 2) as two:
                self._ldmatrix((b_fragments, two * 4), b, stage, first_column + two * 16, step * self._step, is_a=False)
            with k.unrolled(acc.atoms_m) as m:
                a_fragment = a(m, step)
                with k.unrolled(acc.atoms_n) as n:
                    c = acc.memory, (m * acc.atoms_n + n) * 4
                    self._mma_sync(c, a_fragment, (b_fragments, n * 2), dtype_name(b.array.format))


class ByteCores(TensorCores):
    """For int8, and from sm_89 on float8, whose tiles must be k-major. A fragment has the bytes that halves would."""

    def _mma_sync(self, c: Place, a: Place, b: Place, b_dtype: str) -> None:
        if self._dtype_name == "int8":
            return super()._mma_sync(c, a, b, b_dtype)
        # The instruction keeps fewer bits of a sum than float32 has, so it sums only its own 32 products.
        k, (sums, first) = self._k, c
        partial = k.scratch(dtypes.float32, 4)
        with k.unrolled(4) as at:
            partial[at] = 0
        super()._mma_sync((partial, 0), a, b, b_dtype)
        with k.unrolled(4) as at:
            sums[first + at] = sums[first + at] + partial[at]
