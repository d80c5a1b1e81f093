"""Exchanges CPU tensors with other array libraries, without copying."""

from typing import Any

import torch

from_dlpack = torch.from_dlpack


def to_dlpack(tensor: torch.Tensor) -> Any:
    return tensor.detach().__dlpack__()
