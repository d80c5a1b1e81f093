"""Storages that know their dtype. PyTorch has deprecated them, but every checkpoint names them."""

from __future__ import annotations

import copy
import copyreg
import io
import sys
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from torchless.core.ops import creation
from torchless.core.primitives import untyped_storage
from torchless.core.primitives.untyped_storage import UntypedStorage
from torchless.core.tensor import Tensor, dtypes
from torchless.errors import UnsupportedError

_FORWARDED = ("_cdata", "data_ptr", "device", "filename", "get_device", "is_cuda", "is_pinned", "is_shared", "nbytes")


class TypedStorage:
    dtype: dtypes.dtype
    is_sparse = False
    _grows = True  # to fit a tensor that is rebuilt on it. One that came from a file does not

    def __init__(
        self,
        source: Any = 0,
        *,
        wrap_storage: UntypedStorage | None = None,
        dtype: dtypes.dtype | None = None,
        device: Any = None,
        _internal: bool = False,
    ) -> None:
        """`source` is a number of elements, or their values."""
        self.dtype = dtype or getattr(self, "dtype", dtypes.default)
        if wrap_storage is None:
            make = creation.empty if isinstance(source, int) else creation.tensor
            wrap_storage = untyped_storage.of(make(source, dtype=self.dtype, device=device or "cpu"))
        self._untyped_storage = wrap_storage

    @classmethod
    def from_file(cls, filename: str, shared: bool = False, size: int = 0) -> TypedStorage:
        return cls(wrap_storage=UntypedStorage.from_file(filename, shared, size * cls.dtype.itemsize))

    @classmethod
    def from_buffer(cls, buffer: Any, byte_order: str = "native", count: int = -1, offset: int = 0) -> TypedStorage:
        """A copy of the bytes."""
        if byte_order not in ("native", sys.byteorder) and cls.dtype.itemsize > 1:
            raise UnsupportedError("A storage is read only in this machine's byte order. Swap the bytes with numpy.")
        data = bytearray(buffer)[offset:]
        size = len(data) if count < 0 else count * cls.dtype.itemsize
        if size > len(data) or size % cls.dtype.itemsize:
            raise ValueError(f"{len(data)} bytes do not hold the {cls.dtype} values that were asked for")
        return cls(wrap_storage=untyped_storage.on_memory(data[:size]))

    def __getattr__(self, name: str) -> Any:
        if name not in _FORWARDED:
            raise AttributeError(f"'TypedStorage' object has no attribute {name!r}")
        return getattr(self._untyped_storage, name)

    def untyped(self) -> UntypedStorage:
        return self._untyped_storage

    def _values(self) -> Tensor:
        return self._untyped_storage._as_tensor(self.dtype)

    def _holding(self, untyped: UntypedStorage) -> TypedStorage:
        return TypedStorage(wrap_storage=untyped, dtype=self.dtype)

    def element_size(self) -> int:
        return self.dtype.itemsize

    def size(self) -> int:
        return self._untyped_storage.nbytes() // self.dtype.itemsize

    __len__ = _size = size

    def __getitem__(self, index: int) -> Any:
        if not isinstance(index, int):
            raise RuntimeError(f"can't index a TypedStorage with {type(index).__name__}")
        return self._values()[index].item()

    def __setitem__(self, index: Any, value: Any) -> None:
        self._values()[index] = value

    def tolist(self) -> list[Any]:
        return list(self._values().tolist())

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tolist())

    def __repr__(self) -> str:
        values = "..." if self.device.type == "meta" else " " + "\n ".join(map(str, self))
        return f"{values}\n[torch.storage.TypedStorage(dtype={self.dtype}, device={self.device}) of size {len(self)}]"

    def fill_(self, value: Any) -> TypedStorage:
        self._values().fill_(value)
        return self

    def copy_(self, source: Any, non_blocking: bool = False) -> TypedStorage:
        self._untyped_storage.copy_(source)
        return self

    def resize_(self, size: int) -> TypedStorage:
        self._untyped_storage.resize_(size * self.dtype.itemsize)
        return self

    def share_memory_(self) -> TypedStorage:
        self._untyped_storage.share_memory_()
        return self

    def clone(self) -> TypedStorage:
        return self._holding(self._untyped_storage.clone())

    def cpu(self) -> TypedStorage:
        return self._holding(self._untyped_storage.cpu())

    def cuda(self, device: Any = None, non_blocking: bool = False) -> TypedStorage:
        return self._holding(self._untyped_storage.cuda(device))

    def __deepcopy__(self, memo: dict[Any, Any]) -> TypedStorage:
        return self._holding(copy.deepcopy(self._untyped_storage, memo))


class _NamedStorage(type):
    """The type of classes such as `FloatStorage`, to which every CPU storage of their dtype belongs."""

    dtype: dtypes.dtype

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, TypedStorage) and instance.dtype is cls.dtype and instance.device.type == "cpu"


NAMED_TYPES: dict[dtypes.dtype, type] = {
    dtype: _NamedStorage(f"{dtype._label}Storage", (TypedStorage,), {"dtype": dtype, "__module__": "torch"})
    for dtype in dtypes.BY_NAME.values()
    if dtype is dtypes.bfloat16 or (dtype._label.isalpha() and dtype is not dtypes.complex32)
}


def is_storage(obj: object, /) -> bool:
    return isinstance(obj, TypedStorage | UntypedStorage)


def _load_from_bytes(saved: bytes) -> Any:
    return import_module("torch.serialization").load(io.BytesIO(saved))


def _reduce(storage: TypedStorage | UntypedStorage) -> tuple[Any, ...]:
    """For plain `pickle`, which has nowhere else to put the bytes."""
    stream = io.BytesIO()
    import_module("torch.serialization").save(storage, stream, _use_new_zipfile_serialization=False)
    return _load_from_bytes, (stream.getvalue(),)


for _class in (UntypedStorage, TypedStorage, *NAMED_TYPES.values()):
    copyreg.pickle(_class, _reduce)
