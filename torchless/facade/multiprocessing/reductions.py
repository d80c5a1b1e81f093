"""How storages travel between processes: shared ones as an open file to map, and the others as copies."""

import copyreg
import sys
from multiprocessing import reduction
from typing import Any

from torch.storage import TypedStorage, UntypedStorage
from torchless.core.primitives import untyped_storage


def _mapped(sent: Any, nbytes: int, dtype: Any) -> TypedStorage | UntypedStorage:
    descriptor = sent.detach()
    storage = untyped_storage.on_memory(untyped_storage.map_file(descriptor, nbytes, shared=True))
    untyped_storage.keep_descriptor(storage._storage, descriptor)
    return storage if dtype is None else TypedStorage(wrap_storage=storage, dtype=dtype)


def _reduce(storage: TypedStorage | UntypedStorage) -> Any:
    descriptor = untyped_storage.descriptors.get(storage.untyped()._storage)
    if descriptor is None or not storage.nbytes():
        return copyreg.dispatch_table[type(storage)](storage)
    return _mapped, (reduction.DupFd(descriptor), storage.nbytes(), getattr(storage, "dtype", None))


if sys.platform != "win32":
    reduction.ForkingPickler.register(TypedStorage, _reduce)
    reduction.ForkingPickler.register(UntypedStorage, _reduce)
