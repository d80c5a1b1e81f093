"""How storages travel between processes: on the CPU as a file for both to map, and from a GPU as copies."""

import copyreg
import functools
import os
import sys
import weakref
from multiprocessing import reduction
from multiprocessing.reduction import ForkingPickler
from typing import Any

from torch.storage import TypedStorage, UntypedStorage
from torchless.core.primitives import untyped_storage
from torchless.core.tensor import Tensor
from torchless.files.mapping import map_file
from torchless.files.replacing import reserve

strategy = "file_descriptor"


class StorageWeakRef:
    """Identifies a storage without keeping it alive."""

    def __init__(self, storage: TypedStorage | UntypedStorage) -> None:
        self.cdata, self._target = storage._cdata, weakref.ref(storage.untyped()._storage)

    def expired(self) -> bool:
        return self._target() is None

    def __hash__(self) -> int:
        return self.cdata

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StorageWeakRef) and self._target is other._target


@functools.cache
def _allow_many_files() -> None:
    """Each shared storage holds descriptors open, and a model has more storages than the usual soft limit."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard != resource.RLIM_INFINITY and soft < hard:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


class _Link:
    """A name of its own for a storage's file, which its one receiver removes."""

    def __init__(self, original: str) -> None:
        self.path = f"{original}-{os.urandom(8).hex()}"
        os.link(original, self.path)

    def detach(self) -> int:
        descriptor = os.open(self.path, os.O_RDWR)
        os.unlink(self.path)
        return descriptor


def _mapped(sent: Any, nbytes: int, dtype: Any) -> TypedStorage | UntypedStorage:
    _allow_many_files()
    descriptor = sent.detach()
    storage = untyped_storage.on_memory(map_file(descriptor, nbytes, shared=True))
    untyped_storage.keep_descriptor(storage._storage, descriptor)
    return storage if dtype is None else TypedStorage(wrap_storage=storage, dtype=dtype)


def reduce_storage(storage: TypedStorage | UntypedStorage) -> Any:
    if storage.device.type != "cpu" or not storage.nbytes():
        return copyreg.dispatch_table[type(storage)](storage)
    _allow_many_files()
    untyped = storage.untyped()
    if strategy == "file_system" and not untyped.is_shared():
        _move_to_named_file(untyped)
    if (name := _names.get(untyped._storage)) and os.path.exists(name):
        sent: Any = _Link(name)
    else:
        sent = reduction.DupFd(untyped_storage.descriptors[untyped.share_memory_()._storage])
    return _mapped, (sent, storage.nbytes(), getattr(storage, "dtype", None))


_names: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def _move_to_named_file(storage: UntypedStorage) -> None:
    import tempfile
    from multiprocessing.util import Finalize

    descriptor, name = tempfile.mkstemp(prefix="torchless-", dir="/dev/shm" if os.path.isdir("/dev/shm") else None)
    # A child process runs no atexit functions. The priority puts this after its queues have been flushed.
    Finalize(storage._storage, os.unlink, (name,), exitpriority=-100)
    reserve(name, storage.nbytes())  # a full disk must raise here, not as a signal at the first touch
    storage._move_to_file(descriptor)
    _names[storage._storage] = name


def reduce_tensor(tensor: Tensor) -> Any:
    if tensor.requires_grad and not tensor.is_leaf:
        raise RuntimeError("Gradients do not flow between processes: detach() a tensor with a history to send it")
    return tensor.__reduce_ex__(2)


if sys.platform != "win32":
    ForkingPickler.register(TypedStorage, reduce_storage)
    ForkingPickler.register(UntypedStorage, reduce_storage)
    ForkingPickler.register(Tensor, reduce_tensor)
