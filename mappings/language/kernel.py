"""What a mapping that writes its own loops is given: a `Kernel` to write them with, and an `Array` for each tensor.

Sizes and strides are run-time values, so one compilation serves every shape. The exceptions are Python integers: a
size of 1, and a stride of 0 or 1. The same function serves the CPU and GPUs.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, Protocol

from tinygrad import UOp

from torchless.mappings.language.formats import Format
from torchless.mappings.language.pairs import Value

Index = UOp | int
Fold = Literal["sum", "product", "max", "min"]  # the last for integers only


class Memory(Protocol):
    """Flat memory of one tinygrad dtype. Loads and stores happen in the order written."""

    dtype: Any

    def __getitem__(self, position: Index) -> UOp: ...
    def __setitem__(self, position: Index, value: UOp | float) -> None: ...
    def absolute(self, position: Index) -> UOp:
        """The position counted from an address that is aligned for any load."""


class Array(Protocol):
    """A tensor. Values are read and written in `format.opmath`. Indices are not checked.

    An input may be deferred elementwise work, which each read computes. It then has no `strides` and no `memory`.
    """

    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    format: Format
    memory: Memory
    tensors: Sequence["Array"]  # those in memory that a read loads from

    def __getitem__(self, index: Index | tuple[Index, ...]) -> Any: ...
    def __setitem__(self, index: Index | tuple[Index, ...], value: Value) -> None: ...
    def position(self, index: Sequence[Index]) -> Index: ...
    def fetch(self, index: tuple[Index, ...]) -> None:
        """Ask the CPU's L2 for the memory behind a value. The index may lie outside."""

    def along(self, run: Any) -> Callable[[Any], Any]:
        """Loads a `runs.Run`, or the like, now. The function gives the value at each of its steps."""

    def from_tensors(self, k: Any, read: Callable[["Array"], Any]) -> Any:
        """The value, given the one that `read` takes from each operand. `k` settles the steps."""

    def assign(self, run: Any, values: Callable[[Any], Any]) -> None:
        """Stores the value at each step of a run."""


class Kernel(Protocol):
    """The outermost statement is one of `parallel`, `tiles`, `elements` and `blocks`, over sizes of the arguments.

    A value loaded or settled inside a `with` block is not visible after it; keep it in `scratch` instead.
    """

    on_gpu: bool
    index_dtype: Any
    native_half: bool  # whether float16 is converted by an instruction
    vectorises_loads: bool  # whether to load and store neighbours together, by `runs.Run`
    unrounded: dict[tuple[Format, Any], Any]  # for each result of `Format.round`, what it was given

    def parallel(self, shape: Sequence[Index]) -> AbstractContextManager[tuple[UOp, ...]]:
        """Each index is an independent piece of work, for one thread."""

    def elements(self, shape: Sequence[Index]) -> AbstractContextManager[tuple[UOp, ...]]:
        """The same for very small pieces: the CPU vectorises along the last dimension."""

    def tiles(self, shape: Sequence[Index], width: Index) -> AbstractContextManager[tuple[tuple[UOp, ...], UOp, Index]]:
        """Runs of at most `width` along the last dimension (1 on a GPU): the other indices, the start and the
        length.
        """

    def blocks(self, shape: Sequence[Index]) -> AbstractContextManager[tuple[UOp, ...]]:
        """Each index is for one CPU thread or one thread block, with `block_stride`, `block_reduce` and `leader`."""

    def block_stride(self, shape: Sequence[Index]) -> AbstractContextManager[tuple[UOp, ...]]:
        """Loops whose steps the block divides, always in the same way."""

    def block_reduce(self, kind: Fold, dtype: Any, shape: Sequence[Index], term: Callable[..., UOp]) -> UOp:
        """`fold` over `block_stride` loops. Every member gets the result. Not for use inside another loop."""

    def leader(self) -> AbstractContextManager[None]:
        """Run by one member of the block."""

    def fold(self, kind: Fold, dtype: Any, shape: Sequence[Index], term: Callable[..., UOp]) -> UOp:
        """Combine `term(*index)` over `shape`, in any order."""

    def loop(self, count: Index) -> AbstractContextManager[UOp]: ...
    def short_loop(self, count: Index) -> AbstractContextManager[UOp]:
        """A loop of a few vectors at most, whose end the CPU should not leave to single values."""

    def plain_loop(self, count: Index) -> AbstractContextManager[UOp]:
        """A loop that is not worth vectorising, or unrolling whole."""

    def loops(self, shape: Sequence[Index]) -> AbstractContextManager[tuple[UOp, ...]]: ...
    def when(self, condition: UOp) -> AbstractContextManager[None]: ...
    def unravel(self, item: UOp, shape: Sequence[Index]) -> tuple[UOp, ...]: ...
    def scratch(self, dtype: Any, count: int = 1) -> Memory:
        """Uninitialised memory of this thread's own."""

    def settle(self, value: UOp | float, dtype: Any = None) -> UOp:
        """Compute a value here, once."""
