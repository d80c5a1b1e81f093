"""The memory that tensors view, and the deferred work that may stand for its contents."""

from __future__ import annotations

import functools
import operator
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from torchless.core.tensor import dtypes
from torchless.core.tensor.layout import Layout, Shape
from torchless.core.tensor.thread_state import mode
from torchless.engine.backends.cpu.cpu_device import host
from torchless.engine.backends.cpu.host_memory import host_block
from torchless.engine.codegen.builder import Builder
from torchless.engine.runtime.collector import Uncollected
from torchless.engine.runtime.device import Device
from torchless.engine.runtime.memory_pool import Block
from torchless.errors import OutOfMemoryError
from torchless.mappings.language.pairs import Value


def _holders(view: np.ndarray) -> int:
    """numpy points every view at the array that owns the memory, so that array's references count them."""
    return sys.getrefcount(view.base) if type(view.base) is np.ndarray and view.base.flags.owndata else 0


_ONLY_THE_VIEW = _holders(np.empty(1)[:])


class Storage(Uncollected):
    """Bytes on one device. They are in `block`, or still to be computed by `pending`, or with neither, uninitialised.

    Use `fusion.materialise` and `fusion.writable` to get at them. The cycle collector leaves it alone, because it would
    give the block back, and forget the pending work, while other finalizers can still use them.
    """

    __slots__ = (
        "__weakref__",
        "_fixed",
        "_lent",
        "_reach",
        "backend",
        "block",
        "copies",
        "exposed",
        "has_readers",
        "inference",
        "nbytes",
        "pending",
        "tracked",
        "version",
    )

    materialise: ClassVar[Callable[[Storage], Block]]  # `fusion.materialise`, for the launch that `fusion` builds on
    _reach: int
    copies: dict[int, tuple[Any, Storage]]  # see `lazy.kept_copies`. Most storages never get this attribute

    def __init__(self, backend: Device | None, nbytes: int) -> None:
        self.block: Block | None = None
        self.pending: Pending | None = None
        self.backend = backend
        self.nbytes = nbytes
        self.version = 0
        self.exposed = False  # outside code knows its address, and may write to it at any time
        self.has_readers = 0  # how many deferred steps and kept copies may read it, at most
        self.inference = mode.inference
        self.tracked = False  # some tensor on it has required a gradient

    # A finalizer written in Python would swallow Ctrl-C. Without a block there is no such attribute, and none runs.
    __del__ = property(operator.attrgetter("block.give_back"))

    def allocate(self) -> Block:
        """A block of this size. It is not yet this storage's own."""
        if self.backend is None:
            raise NotImplementedError("Cannot copy out of meta tensor; no data!")
        try:
            return self.backend.memory.allocate(self.nbytes)
        except MemoryError:
            if not _drop_all_copies():
                raise self._no_room(self.backend) from None
        return self.allocate()

    def keep_copy(self, offset: int, plan: Any, copy: Storage) -> None:
        self.copies = {**getattr(self, "copies", {}), offset: (plan, copy)}
        self.has_readers, with_copies[id(self)] = self.has_readers + 1, weakref.ref(self)

    def fix(self) -> None:
        """Others share the memory, so it can no longer be resized."""
        self._fixed = True

    def lend(self) -> None:
        """Outside code gets the address from us."""
        self._lent = True

    def is_left_to_us(self) -> bool:
        """Whether the memory was borrowed from a numpy array to which nothing else leads any more."""
        return not hasattr(self, "_lent") and self.block is not None and _holders(self.block.owner) == _ONLY_THE_VIEW

    @property
    def is_fixed(self) -> bool:
        return hasattr(self, "_fixed")

    @property
    def reach(self) -> int:
        """How many bytes its tensors may view: the largest size that it has had."""
        return getattr(self, "_reach", self.nbytes)

    def set_size(self, nbytes: int) -> None:
        self._reach, self.nbytes = max(self.reach, nbytes), nbytes
        self.__class__ = _Shrunk if nbytes < self._reach else Storage

    def require_possible(self) -> None:
        """Memory is taken on first use, but a size that could never be had is an error at once."""
        if self.backend is host:
            self.allocate().give_back()  # untouched pages cost nothing
        elif self.backend is not None and 0 < self.backend.report().total_memory < self.nbytes:
            raise self._no_room(self.backend)

    def _no_room(self, backend: Device) -> RuntimeError:
        if backend is host:
            return RuntimeError(
                f"DefaultCPUAllocator: can't allocate memory: you tried to allocate {self.nbytes} bytes."
            )
        return OutOfMemoryError(
            f"CUDA out of memory. Tried to allocate {self.nbytes / 2**20:.2f} MiB, with "
            f"{backend.memory.allocated / 2**20:.2f} MiB already allocated on {backend.name}."
        )


with_copies: dict[int, weakref.ref[Storage]] = {}
"""By identity. Some may have lost their copies, or be gone."""


def _drop_all_copies() -> bool:
    """Returns whether there may have been any."""
    had_any = bool(with_copies)
    for identity in list(with_copies):
        if (reference := with_copies.pop(identity, None)) and (storage := reference()):
            storage.copies = {}
    return had_any


class _Shrunk(Storage):
    """Kernels trust a tensor's layout, so it keeps room for the tensors that viewed it before, or refuses them."""

    __slots__ = ()

    def allocate(self) -> Block:
        if not self.nbytes:
            raise RuntimeError("This tensor's storage was resized to 0 bytes. Resize it back before using the tensor.")
        return Storage(self.backend, self.reach).allocate()


@dataclass(frozen=True, eq=False)
class Step:
    """One elementwise op, with its dtypes decided."""

    key: str  # stands for `compute` in the kernel cache
    compute: Callable[[Builder | None, list[Value]], Value]  # without a builder, only to see what it reads
    dtype: dtypes.dtype


@functools.cache
def conversion_step(source: dtypes.dtype, target: dtypes.dtype) -> Step:
    return Step(f"{source} to {target}", lambda k, values: target._format.widen(values[0]), target)


class Number(NamedTuple):
    """A kernel's argument that may differ from launch to launch."""

    value: Any
    dtype: dtypes.dtype


View = tuple[Storage | None, Layout, int]
"""A storage, a layout and an offset. Without a storage, the values are the positions themselves."""


class Pending:
    """What a storage will hold: a step on operands that have the shape of `layout`, which covers the storage."""

    __slots__ = ("fleeting", "folded", "free", "layout", "operands", "order", "step", "steps", "widest")

    def __init__(
        self, step: Step, layout: Layout, operands: Sequence[View | Number], order: Shape | None = None
    ) -> None:
        self.step, self.layout, self.operands = step, layout, operands
        self.steps = 1
        self.widest = layout.nbytes  # of its steps
        self.folded = False  # a kernel has computed it in passing; the next reader stores it instead of repeating that
        self.free = True  # it reads no memory or is `unstored`, so it may be computed any number of times
        self.fleeting = False
        self.order = order  # in memory, of its operands, if that is not the layout's: `lazy.reordering`


class Reordered(Pending):
    """Values that are already `stored` in another order. Nothing else leads there, so it may stay pending for good."""

    __slots__ = ("stored",)

    def __init__(self, layout: Layout, stored: Storage, stored_as: Layout) -> None:
        super().__init__(conversion_step(layout.dtype, layout.dtype), layout, [(stored, stored_as, 0)])
        self.stored, self.order = stored, tuple(stored_as.order())


def borrow(memory: np.ndarray) -> Storage:
    """A CPU storage on outside memory, given as a flat array of bytes."""
    return on_block(host_block(memory))


def on_block(block: Block) -> Storage:
    storage = Storage(host, block.size)
    storage.exposed = storage._fixed = True
    storage.block = block
    return storage
