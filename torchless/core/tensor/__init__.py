"""The `Tensor` class. Its methods are the ops that `core.ops` registers."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from operator import attrgetter
from typing import TYPE_CHECKING, Any, cast

from torchless.core.tensor import devices, dtypes
from torchless.core.tensor.layout import Layout, Shape, Size, packed, wrap_dim
from torchless.core.tensor.storage import Storage
from torchless.core.tensor.thread_state import mode

if TYPE_CHECKING:
    from torchless.core.autograd.nodes import Attached, History

    _method: Any = ...  # stands for any method

    class _Base(Any):
        """Methods are added at run time. Unless operators are listed, type checkers take `2 * tensor` for an int."""

        __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = __matmul__ = _method
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = __rmatmul__ = _method
        __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = __rand__ = __ror__ = __rxor__ = __rlshift__ = _method
        __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _method

else:
    _Base = object


class Tensor(_Base):
    """A strided view of a storage. Nothing of ours goes in `__dict__`, which libraries copy as keyword arguments."""

    __module__ = "torch"
    __slots__ = (
        "__dict__",
        "__weakref__",
        "_attached",
        "_base",
        "_counts_writes",
        "_history",
        "_layout",
        "_offset",
        "_storage",
        "_viewed_at",
    )
    __array_priority__ = 1000

    _storage: Storage
    _layout: Layout
    _offset: int  # in elements
    _base: Tensor | None  # for a view, the tensor whose history a write through it changes
    _viewed_at: int | None  # for a view, the version that it was made at, or None if `no_grad` cut it off its base
    _history: History | None
    _attached: Attached  # unset until it has a `.grad` or hooks
    _counts_writes: bool  # False for `.data`, whose writes autograd does not notice

    # Getters that run no Python code.
    shape = cast("Size", property(attrgetter("_layout.size")))
    dtype = cast("dtypes.dtype", property(attrgetter("_layout.dtype")))
    device = cast("devices.device", property(attrgetter("_layout.device")))
    ndim = cast("int", property(attrgetter("_layout.rank")))

    def dim(self) -> int:
        return len(self._layout.shape)

    def numel(self) -> int:
        return self._layout.numel

    def size(self, dim: int | None = None) -> Any:
        return self._layout.size if dim is None else self._layout.shape[self._existing_dim(dim)]

    def stride(self, dim: int | None = None) -> Any:
        return self._layout.strides if dim is None else self._layout.strides[self._existing_dim(dim)]

    def storage_offset(self) -> int:
        return self._offset

    def _existing_dim(self, dim: int) -> int:
        if not self._layout.shape:
            raise IndexError(f"Dimension specified as {dim} but tensor has no dimensions")
        return wrap_dim(dim, len(self._layout.shape))

    def __len__(self) -> int:
        if not self._layout.shape:
            raise TypeError("len() of a 0-d tensor")
        return self._layout.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        if not self._layout.shape:
            raise TypeError("iteration over a 0-d tensor")
        return iter(self.unbind(0))

    def __hash__(self) -> int:
        return id(self)

    ndimension = dim
    nelement = numel


_new = object.__new__
_SURELY_POSSIBLE = 1 << 31  # bytes
oversized: set[weakref.ref[Storage]] = set()
"""The storages from `deferred` for which there is no room."""


def wrap(storage: Storage, layout: Layout, offset: int = 0, cls: type[Tensor] = Tensor) -> Tensor:
    """A tensor without history."""
    tensor = _new(cls)
    tensor._storage = storage
    tensor._layout = layout
    tensor._offset = offset
    tensor._base = tensor._history = None
    tensor._counts_writes = True
    return tensor


def viewed(tensor: Tensor, layout: Layout) -> Tensor:
    """Its memory from the same start, in another layout and without history."""
    return wrap(tensor._storage, layout, tensor._offset)


def uninitialised(layout: Layout) -> Tensor:
    """It takes no memory until it is used."""
    storage = Storage(layout.backend, layout.nbytes)
    if layout.nbytes > _SURELY_POSSIBLE:
        storage.require_possible()
    return wrap(storage, layout)


def deferred(layout: Layout) -> Tensor:
    """For pending work. If it could never be stored, that is an error only once an op returns it to the program."""
    storage = Storage(layout.backend, layout.nbytes)
    if layout.nbytes > _SURELY_POSSIBLE:
        try:
            storage.require_possible()
        except RuntimeError:
            oversized.add(weakref.ref(storage, oversized.discard))
    return wrap(storage, layout)


def allocated(layout: Layout) -> Tensor:
    """Uninitialised, and with its block. Every small op comes here, so `wrap` is spelled out."""
    tensor = _new(Tensor)
    tensor._storage = storage = Storage(layout.backend, layout.nbytes)
    try:
        storage.block = layout.free_list.pop() if layout.free_list else storage.allocate()
    except IndexError:  # another thread took the last one
        storage.block = storage.allocate()
    tensor._layout = layout
    tensor._offset = 0
    tensor._base = tensor._history = None
    tensor._counts_writes = True
    return tensor


def empty(shape: Shape, dtype: dtypes.dtype, device: devices.device) -> Tensor:
    layout = packed(tuple(shape), dtype, device)
    return allocated(layout) if layout.free_list else uninitialised(layout)


def requires_grad(tensor: Tensor) -> bool:
    return tensor._history is not None or (tensor._base is not None and tensor._base._history is not None)


def tracking(*operands: Any) -> bool:
    """Whether an op on these must be recorded. Anything that is not a tensor is passed over."""
    for operand in operands:
        if isinstance(operand, Tensor) and operand._storage.tracked and requires_grad(operand):
            return mode.enabled
    return False
