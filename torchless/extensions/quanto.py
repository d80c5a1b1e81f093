"""The operators of optimum-quanto that it would compile against PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def unpack(packed: Tensor, bits: int) -> Tensor:
    """Each field of a byte belongs to another share of the rows."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device).view(-1, *[1] * packed.ndim)
    return ((packed >> shifts) & (2**bits - 1)).flatten(0, 1)


KERNELS: dict[str, Callable[..., Any]] = {"unpack": unpack}
IN_PYTHON = {("qbytes_mm", "CPU"), ("qbytes_mm", "CUDA")}
