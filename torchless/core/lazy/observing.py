"""How the layers below tell a recording what happens to storages. With nothing recording, each place pays one test."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from threading import get_ident
from typing import Any, Protocol

from torchless.core.tensor import Tensor
from torchless.core.tensor.storage import Storage
from torchless.engine.backends.cpu import host_memory
from torchless.engine.runtime.device import Launch
from torchless.engine.runtime.memory_pool import Block


class Observer(Protocol):
    writes_tape: bool
    """If not, it only traces one op, which should take the way that it takes unobserved."""

    def is_interrupted(self) -> bool:
        """Whether the code that runs now is none of its business, as a finalizer may be."""

    def launched(self, plan: Launch, operands: Sequence[Any]) -> bool:
        """Returns whether the kernel is also to run now."""

    def made(self, storage: Storage) -> bool:
        """Whether the storage is younger than the recording."""

    def will_write(self, storage: Storage) -> None: ...
    def moved(self, source: Storage, target: Storage) -> None:
        """`target` has taken the block of `source`. The recording made both."""

    def carry(self, copy: Callable[[Storage, Storage], None], source: Storage, target: Storage) -> None:
        """`copy(source, target)` moves values to another device."""

    def constant(self, make: Callable[[], Tensor]) -> Tensor:
        """`make` gives a new tensor whose values come from Python."""

    def draw(self, sample: Callable[..., Tensor], generator: Any) -> Tensor:
        """`sample()` gives a new tensor of other random values each time. It may be given a stream to draw from."""

    def read_state(self, read: Callable[[], Tensor], generator: Any) -> Tensor:
        """`read` gives a random generator's state as a new tensor."""

    def restore_state(self, restore: Callable[[Tensor], Any], generator: Any, state: Tensor) -> None: ...
    def check(self, raise_fault: Callable[[], None], is_immediate: bool) -> None:
        """A kernel may have met a bad index. The function raises that, or on a GPU arranges for it."""

    def verify(self, check: Callable[..., None], tensors: Sequence[Tensor], error: type[Exception]) -> None:
        """Call `check(*tensors)`, which reads their values, and may raise `error` but has no other effect."""

    def compute(self, function: Callable[..., Tensor], tensors: Sequence[Tensor]) -> Tensor:
        """`function(*tensors)`, which reads their values in Python. It gives a new dense tensor, and has no effect."""

    def run_kernel(self, kernel: Callable[..., Any], fake: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Offers to `compute` a custom operator that writes no argument. NotImplemented if that has not been done."""

    def read(self, read: Callable[[Tensor], Any], tensor: Tensor) -> Any:
        """`read(tensor)`, which each replay repeats for the call's result. NotImplemented if that cannot be."""

    def before_backward(self, roots: Sequence[Any], accumulates: bool) -> None:
        """A backward pass is about to start from these nodes. One that `accumulates` adds to `.grad`s."""

    def rerun(self, method: Callable[[Any], Any], owner: Any, written: list[Tensor] | None) -> bool:
        """Offers to have each replay call `method(owner)` as Python. Returns whether that has now been called.

        It is the step of an optimizer, which writes only its own state and `written`, or else of a schedule.
        """

    def write_on_host(self, write: Callable[[Block, int], None], storage: Storage, start: int) -> None:
        """`write(block, start)` puts other bytes there each time."""

    def touched_on_host(self, block: Block) -> None: ...
    def exposed(self, storage: Storage) -> None: ...
    def refuse(self, reason: str) -> None:
        """Something happens that a replay would miss. `reason` follows the word "it"."""


observers: dict[int, Observer] = {}
"""By thread."""
waiting: dict[int, Observer] = {}
"""The same for those that are paused."""


def current() -> Observer | None:
    observer = observers.get(get_ident())
    return None if observer is None or observer.is_interrupted() else observer


def is_taping() -> bool:
    """Test `observers` first."""
    return (observer := observers.get(get_ident())) is not None and observer.writes_tape


def refuse_variant() -> None:
    """The op's Python must run in every call. That does not stop a tape."""
    if observers and not is_taping():
        refuse("needs its Python")


def warn(message: str, stacklevel: int) -> None:
    """For an op, which then warns in every call."""
    refuse_variant()
    warnings.warn(message, stacklevel=stacklevel + 1)


def refuse(reason: str) -> None:
    if observers and (observer := current()):
        observer.refuse(reason)


def by_values(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """For work that depends on values while its result's layout does not. A replay calls the function again."""
    if observers and (observer := current()) and all(type(each._storage) is Storage for each in tensors):
        return observer.compute(function, tensors)
    return function(*tensors)


def run_kernel(kernel: Callable[..., Any], fake: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return NotImplemented if (observer := current()) is None else observer.run_kernel(kernel, fake, args, kwargs)


def read(read: Callable[[Tensor], Any], tensor: Tensor) -> Any:
    return NotImplemented if (observer := current()) is None else observer.read(read, tensor)


def rerun(method: Callable[[Any], Any], owner: Any, written: list[Tensor] | None = None) -> bool:
    return (observer := current()) is not None and observer.rerun(method, owner, written)


def _touched_on_host(block: Block) -> None:
    if (observer := current()) is not None:
        observer.touched_on_host(block)


@contextlib.contextmanager
def observed_by(observer: Observer) -> Iterator[None]:
    host_memory.watchers.append(_touched_on_host)
    try:
        observers[get_ident()] = observer
        yield
    finally:
        observers.pop(get_ident(), None)
        host_memory.watchers.pop()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    if (observer := observers.pop(thread := get_ident(), None)) is not None:
        waiting[thread] = observer
    try:
        yield
    finally:
        if observer is not None:
            observers[thread] = waiting.pop(thread, observer)


def is_held(storage: Storage) -> bool:
    """Whether a paused recording has made it, and would miss the launch that computes it."""
    return (observer := waiting.get(get_ident())) is not None and observer.made(storage)
