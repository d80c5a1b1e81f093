"""What libraries ask before they take a path that `vmap` or `jvp` could not follow."""

from typing import NamedTuple

from torchless.core.dispatch import state
from torchless.core.dispatch.batching import Batch, Batched
from torchless.core.dispatch.native_enum import NativeEnum
from torchless.core.tensor import Tensor


class TransformType(NativeEnum):
    Torch, Vmap, Grad, Jvp, Functionalize = range(5)


class _Interpreter(NamedTuple):
    kind: TransformType

    def key(self) -> TransformType:
        return self.kind


def get_interpreter_stack() -> list[_Interpreter] | None:
    """`grad` is not among them: it is ordinary autograd here."""
    kinds = (TransformType.Vmap if isinstance(level, Batch) else TransformType.Jvp for level in state.thread.levels)
    return list(map(_Interpreter, kinds)) or None


def is_batchedtensor(tensor: Tensor) -> bool:
    return isinstance(tensor._storage, Batched)


def is_legacy_batchedtensor(tensor: Tensor) -> bool:
    """PyTorch has a second `vmap`, for batched gradients. There is one here."""
    return False


def is_functorch_wrapped_tensor(tensor: Tensor) -> bool:
    return state.level_of([tensor]) is not None


def get_unwrapped(tensor: Tensor) -> Tensor:
    """All the samples of a batch, along the first dimension."""
    if not isinstance(storage := tensor._storage, Batched):
        raise RuntimeError("Only a tensor inside vmap wraps another")
    return storage.whole
