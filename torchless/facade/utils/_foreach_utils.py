"""How other packages' optimizers batch their tensors for the `_foreach_` ops."""

from collections.abc import Sequence
from typing import Any

import torch


def _group_tensors_by_device_and_dtype(
    tensorlistlist: Sequence[Sequence[Any]], with_indices: bool = False
) -> dict[tuple[torch.device, torch.dtype], tuple[list[list[Any]], list[int]]]:
    """Splits parallel lists by the first one's tensors. An empty list stays empty in every group."""
    if not tensorlistlist or not (leaders := tensorlistlist[0]):
        raise RuntimeError("The first list of tensors must not be empty")
    if any(len(tensors) not in (0, len(leaders)) for tensors in tensorlistlist):
        raise RuntimeError("Each list of tensors must be empty, or as long as the first")
    places: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for index, leader in enumerate(leaders):
        places.setdefault((leader.device, leader.dtype), []).append(index)
    return {
        key: (
            [[each[at] for at in indices] if each else [] for each in tensorlistlist],
            indices if with_indices else [],
        )
        for key, indices in places.items()
    }


def _get_foreach_kernels_supported_devices() -> list[str]:
    return ["cuda"]


def _get_fused_kernels_supported_devices() -> list[str]:
    return ["cuda", "cpu"]


def _device_has_foreach_support(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda")


def _has_foreach_support(tensors: Sequence[Any], device: torch.device) -> bool:
    plain = (torch.Tensor, torch.nn.Parameter, type(None))
    return _device_has_foreach_support(device) and all(type(tensor) in plain for tensor in tensors)
