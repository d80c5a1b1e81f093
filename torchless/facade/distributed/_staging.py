"""Tensors as a transport takes them: flat arrays in host memory."""

import numpy as np

import torch
from torch import Tensor
from torchless.core.lazy import fusion
from torchless.core.primitives import transfer
from torchless.core.tensor import empty
from torchless.core.tensor.devices import CPU

_REDUCED_AS = {torch.bool: torch.int32, torch.complex32: torch.complex64}


def reduced_as(dtype: torch.dtype) -> torch.dtype:
    """Engines lack arithmetic on narrow floats."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else _REDUCED_AS.get(dtype, dtype)


class Staged:
    """A contiguous CPU tensor is used in place. It is not exposed by that, so later ops on it still fuse."""

    def __init__(self, tensor: Tensor, *, read: bool, written: bool, dtype: torch.dtype | None = None) -> None:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"A collective takes tensors, not {type(tensor).__name__}")
        if hasattr(tensor, "_local_tensor"):
            raise TypeError("A collective takes plain tensors, not a DTensor. Use its to_local() or redistribute()")
        self._tensor = self.host = tensor.data
        is_flat = tensor.is_contiguous() and not tensor._layout.math_bits
        if tensor.device.type != "cpu" or not is_flat or dtype not in (None, tensor.dtype):
            self.host = empty(tensor.shape, dtype or tensor.dtype, CPU)
            if read:
                self.host.copy_(self._tensor)
        if written and self.host.numel():
            fusion.writable(self.host._storage)
        self.values = transfer.as_array(self.host).reshape(-1)
        self.bytes: np.ndarray = self.values.view(np.uint8)

    def store(self) -> None:
        """Call once the transport has written."""
        if self.host is not self._tensor:
            self._tensor.copy_(self.host)


def source(tensor: Tensor, dtype: torch.dtype | None = None) -> Staged:
    return Staged(tensor, read=True, written=False, dtype=dtype)


def target(tensor: Tensor, dtype: torch.dtype | None = None) -> Staged:
    return Staged(tensor, read=False, written=True, dtype=dtype)
