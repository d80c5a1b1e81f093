"""What a mapping that only the CPU runs is given, beyond `Kernel`: vectors, prefetching, AMX and BLAS."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from tinygrad import UOp

from torchless.mappings.language.kernel import Index, Kernel, Memory

Matrix = tuple[Memory, Index, Index, Index]
"""Memory, the position of the first value, the stride between rows and the stride between columns."""


class CpuKernel(Kernel, Protocol):
    lanes: int  # float32 values in a vector. `engine/codegen/simd.py` has their arithmetic

    def vector_loop(self, count: int) -> AbstractContextManager[UOp]:
        """A loop of a power of two steps that becomes a few vectors and no branch, so its sums stay in registers."""

    def prefetch(self, memory: Memory, position: Index, far: bool = False) -> None:
        """A hint for the CPU's L1, or with `far` its L2. The position may lie outside the memory."""

    def vector(self, memory: Memory, position: Index, lanes: int = 0) -> UOp: ...
    def values(self, memory: Memory, position: Index, count: int) -> UOp:
        """A vector of the memory's own dtype, where `vector` takes its bits as float32."""

    def lane_numbers(self, width: int) -> UOp: ...
    def in_lane_quarters(self, vector: UOp) -> list[UOp]:
        """Each has four neighbours out of every 16 values. AVX2 widens such bytes in one instruction, not three."""

    def store_vector(self, memory: Memory, position: Index, vector: UOp) -> None:
        """Its bits, whatever the memory's dtype."""

    def some_lanes(self, memory: Memory, position: Index, stride: Index, first: UOp, end: UOp, rest: UOp) -> UOp:
        """A vector of values `stride` apart. Lanes before `first` or from `end` on are not read, but are `rest`'s."""

    def join(self, values: Sequence[UOp | float]) -> UOp: ...
    def split(self, vector: UOp) -> list[UOp]: ...
    def shuffle(self, left: UOp, right: UOp, picks: Sequence[int]) -> UOp:
        """The lanes at `picks`, where those of `right` follow those of `left`."""

    def total(self, vector: UOp) -> UOp: ...
    def bf16_dot(self, total: UOp, left: UOp, right: UOp) -> UOp:
        """Of vectors: `total` plus the products of the two bfloat16 in each word. Only on a CPU that has this."""

    def int8_dot(self, total: UOp, left: UOp, right: UOp) -> UOp:
        """The same for four bytes, and a `total` that holds the bits of int32. On x86, `left`'s bytes are unsigned."""

    def int16_dot(self, total: UOp, left: UOp, right: UOp) -> UOp:
        """The same for two int16, on any CPU."""

    def tile_registers(self, wanted: bool) -> AbstractContextManager[None]:
        """Within it, a CPU with AMX has eight registers of 16 by 16 words, for the next four statements."""

    def clear_tile(self, register: int) -> None: ...
    def load_tile(self, register: int, memory: Memory, position: Index, stride: Index) -> None: ...
    def store_tile(self, register: int, memory: Memory, position: Index, stride: Index) -> None: ...
    def multiply_tiles(self, total: int, left: int, right: int) -> None:
        """Add a matrix product to `total`, in which words multiply as in `bf16_dot`."""

    def gemm(self, out: Matrix, left: Matrix, right: Matrix, sizes: Sequence[Index], keep: UOp | float = 0.0) -> None:
        """`out = left @ right + keep * out` by BLAS, for sizes (m, n, k). Only on a CPU that has it.

        Each operand has a stride of 1; for `out` it is the one between columns.
        """
