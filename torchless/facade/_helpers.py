"""The helpers that other projects import from `torch._utils`."""

import sys
import traceback
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torchless.core.ops import joining
from torchless.core.tensor import Tensor

__all__ = [
    "ExceptionWrapper",
    "_flatten_dense_tensors",
    "_get_all_device_indices",
    "_get_available_device_type",
    "_get_device_index",
    "_unflatten_dense_tensors",
    "is_compiling",
]


class ExceptionWrapper:
    """An exception as text, to raise again in another thread or process, since exceptions need not pickle."""

    def __init__(self, exc_info: Any = None, where: str = "in background") -> None:
        kind, error, trace = exc_info or sys.exc_info()
        self.exc_type: Any = RuntimeError if "<locals>" in kind.__qualname__ else kind  # type: ignore[union-attr]
        self.exc_msg, self.where = "".join(traceback.format_exception(kind, error, trace)), where

    def reraise(self) -> NoReturn:
        message = f"Caught {self.exc_type.__name__} {self.where}.\nOriginal {self.exc_msg}"
        try:
            error = self.exc_type(message)
        except Exception:  # the class wants other arguments
            error = RuntimeError(message)
        raise error


def _flatten_dense_tensors(tensors: Sequence[Tensor]) -> Tensor:
    parts = [tensor.contiguous().view(-1) for tensor in tensors]
    return parts[0] if len(parts) == 1 else joining.cat(parts)


def _unflatten_dense_tensors(flat: Tensor, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    sizes = [tensor.numel() for tensor in tensors]
    return tuple(part.view(like.shape) for part, like in zip(flat[: sum(sizes)].split(sizes), tensors))


def _get_device_index(device: Any, optional: bool = False, allow_cpu: bool = False) -> int:
    if isinstance(device, int):
        return device
    place = None if device is None else torch.device(device)
    if place is not None and place.type == "cpu":
        if not allow_cpu:
            raise ValueError(f"{device} is not a GPU")
        return -1
    if place is not None and place.index is not None:
        return place.index
    if not optional:
        raise ValueError(f"{device} names no device's index")
    from torch.cuda import current_device, is_available

    return current_device() if is_available() else -1


def _get_available_device_type() -> str | None:
    return "cuda" if torch.cuda.is_available() else None


def _get_all_device_indices() -> list[int] | None:
    return list(range(torch.cuda.device_count())) or None


def is_compiling() -> bool:
    return torch.compiler.is_compiling()
