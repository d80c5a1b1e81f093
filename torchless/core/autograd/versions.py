"""Version counters. A storage counts the writes to it, and its tensors report that count.

An inference tensor has no counter, and may be written only in inference mode. As in PyTorch, it has one after all if
`detach`, `.data` or `Parameter` made it outside that mode, or if it had one before its `.data` was set.
"""

from __future__ import annotations

from torchless.core.autograd.graph import attached, mode
from torchless.core.dispatch.batching import Batched
from torchless.core.tensor import Tensor


def _offset(tensor: Tensor | None) -> int | None:
    return tensor._attached.version_offset if tensor is not None and hasattr(tensor, "_attached") else None


def version_of(tensor: Tensor) -> int | None:
    if (offset := _offset(tensor)) is None:
        if tensor._storage.inference:
            return None
        offset = _offset(tensor._base) or 0
    return tensor._storage.version + offset


def set_version(tensor: Tensor, version: int) -> None:
    """Its count goes on from here, whatever its storage's is."""
    if version != version_of(tensor):
        attached(tensor).version_offset = version - tensor._storage.version
        tensor._storage.tracked |= tensor._storage.inference  # so that its views keep their base, and can be written


def count_outside_inference(twin: Tensor) -> None:
    """For a new tensor on an inference tensor's memory that is not a view of it."""
    if not mode.inference:
        set_version(twin, 0)


def has_counter(tensor: Tensor) -> bool:
    """Whether it, or the tensor that it is a view of, has one."""
    return not tensor._storage.inference or _offset(tensor) is not None or _offset(tensor._base) is not None


def require_counted(target: Tensor) -> None:
    """Call before changing a tensor's values, sizes or storage."""
    if not mode.inference and not has_counter(target):
        raise RuntimeError(
            "Inplace update to inference tensor outside InferenceMode is not allowed. Make a clone first."
        )


def count_change(target: Tensor) -> None:
    """For a change of sizes or storage, which counts as a write."""
    require_counted(target)
    if type(target._storage) is not Batched:
        target._storage.version += target._counts_writes
