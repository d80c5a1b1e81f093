"""What a kernel promises about its arguments, so that it can be fused with its neighbours, and compiled less often."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


class Promises(NamedTuple):
    """Arguments are counted from the first output. A kernel that makes no promises is left as it is."""

    outputs: int = 1  # it writes to no other argument
    reads_once: tuple[int, ...] = ()  # it takes each value of these by index, about once, so they may be computed
    reads_again: tuple[int, ...] = ()  # the same, a few times
    any_batch: tuple[int, ...] = ()  # these may have any strides in their batch dimensions, which may be split
    takes_epilogue: bool = False  # it only assigns final values to its output, by index, so an epilogue can take them
    by_blocks: bool = False  # each block's leader assigns one value to each output, for a row of the first input


PROMISES: dict[Callable[..., Any], Promises] = {}


def fusable(**promises: Any) -> Callable[[Function], Function]:
    def note(kernel: Function) -> Function:
        PROMISES[kernel] = Promises(**promises)
        return kernel

    return note


BY_RUNS: set[Callable[..., Any]] = set()


def by_runs(kernel: Function) -> Function:
    """For a kernel whose threads take `runs`: on a GPU, a last dimension that is shorter than one is compiled in."""
    BY_RUNS.add(kernel)
    return kernel


INTERLEAVING: set[Callable[..., Any]] = set()


def interleaving(kernel: Function) -> Function:
    """On the CPU, a large launch has a last size or a stride of 2 to 4 compiled in, so that pixels vectorise."""
    INTERLEAVING.add(kernel)
    return kernel


FOR_ANY_SIZE: set[Callable[..., Any]] = set()


def for_any_size(kernel: Function) -> Function:
    """For a kernel that is slow to compile: a size of 1 gets no variant of its own."""
    FOR_ANY_SIZE.add(kernel)
    return kernel
