"""Page-locked memory, from which uploads need not wait."""

from __future__ import annotations

from torchless.core.lazy import fusion, observing
from torchless.core.tensor import devices
from torchless.core.tensor.storage import Storage, pinned
from torchless.engine.backends import discovery
from torchless.engine.backends.cpu.host_memory import host_block


def pin(storage: Storage, device: devices.device) -> None:
    """Move a storage that nothing else has seen yet. It is exposed from then on, so that its memory stays its own."""
    if device is not devices.CPU:
        raise RuntimeError(f"cannot pin a tensor on {device}: only dense CPU tensors can be pinned")
    if storage.is_fixed:
        raise RuntimeError("a tensor on a file cannot be pinned in place. Call pin_memory() for a pinned copy")
    if not (gpus := discovery.gpus()):
        raise RuntimeError("Cannot access accelerator device when none is available, and pinned memory needs one.")
    observing.refuse("pins memory")
    if storage.nbytes:
        try:
            memory = gpus[devices.selection.current_gpu].pinned(storage.nbytes)
        except MemoryError:
            raise RuntimeError(f"CUDA error: out of memory: {storage.nbytes} bytes could not be pinned") from None
        former = fusion.writable(storage)
        memory[:] = former.array[: storage.nbytes]
        storage.block, storage.exposed = host_block(memory), True
        former.give_back()
    pinned.add(storage)
