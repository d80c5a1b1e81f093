"""What a mapping that only GPUs run is given, beyond `Kernel`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from tinygrad import UOp

from torchless.mappings.language.kernel import Fold, Index, Kernel, Memory


class Mma(NamedTuple):
    """A warp's matrix instruction, `c += a @ b`. Each of its `threads` holds a fragment of each matrix.

    A pair of strings lays a fragment out: for each coordinate, where its bits come from, lowest first. A digit is that
    bit of the thread's index, and a letter is a bit of the value's index in the fragment, "a" being the lowest.
    """

    name: str
    threads: int
    a: tuple[str, str]  # m and k
    b: tuple[str, str]  # n and k
    c: tuple[str, str]  # m and n, which has the lower letters
    takes: str = "stored"  # operands as they are "stored", or converted to "float32" or "tf32"
    is_transposed: bool = False  # the instruction takes `b` first, and its rows are our columns
    multiplier: Any = None  # a vendor's own `Multiplier`, in place of `MatrixCores`

    def __repr__(self) -> str:
        return self.name


class GpuKernel(Kernel, Protocol):
    thread: UOp  # within its thread block

    def grid(self, shape: Sequence[Index], threads: int, resident: int = 1) -> AbstractContextManager[tuple[UOp, ...]]:
        """An outermost statement: each index is for one block. A multiprocessor is to have registers for `resident`."""

    def shared_memory(self, dtype: Any, count: int) -> Memory:
        """Uninitialised."""

    def barrier(self) -> None:
        """Every thread of the block must reach it."""

    def unrolled(self, count: int) -> AbstractContextManager[UOp]:
        """A loop whose counter may index `scratch` and still leave it in registers."""

    def rolled(self, count: int) -> AbstractContextManager[UOp]:
        """A loop that is not to be unrolled, since the compiler would then start all of its loads at once."""

    def unrolled_fold(self, kind: Fold, dtype: Any, count: int, term: Callable[[UOp], UOp]) -> UOp: ...

    def load_words(self, memory: Memory, position: Index, count: int) -> list[UOp]:
        """One, two or four uint32 by one instruction, from an address that is a multiple of their length."""

    def store_words(self, memory: Memory, position: Index, words: Sequence[UOp]) -> None: ...

    def add_atomically(self, memory: Memory, position: Index, value: UOp) -> None:
        """For a dtype that the device says it has this for."""

    def wmma(
        self, sizes: tuple[int, int, int], threads: int, names: Sequence[str], *fragments: Sequence[UOp]
    ) -> list[UOp]:
        """A thread's fragment of `a @ b + c`, for sizes (m, n, k) and the dtypes' names. Narrow floats come as bits."""
