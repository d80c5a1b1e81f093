"""Cutting a call's arguments over GPUs, and joining its results."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

Device = int | str | torch.device


def as_device(device: Device) -> torch.device:
    return torch.device("cpu" if device == -1 else f"cuda:{device}" if isinstance(device, int) else device)


def moved(data: Any, device: Device) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(as_device(device)), data)


def _rebuilt(like: Any, items: Any) -> Any:
    return type(like)(*items) if hasattr(like, "_fields") else type(like)(items)


def scatter(inputs: Any, target_gpus: Sequence[Device], dim: int = 0) -> Any:
    """A small batch gives fewer parts than there are GPUs. What is not a tensor goes to each as it is."""
    if isinstance(inputs, Tensor):
        return tuple(part.to(as_device(gpu)) for part, gpu in zip(inputs.chunk(len(target_gpus), dim), target_gpus))
    if isinstance(inputs, tuple | list | dict) and inputs:
        items = inputs.items() if isinstance(inputs, dict) else inputs
        return [_rebuilt(inputs, part) for part in zip(*(scatter(item, target_gpus, dim) for item in items))]
    return [inputs] * len(target_gpus)


def scatter_kwargs(inputs: Any, kwargs: Any, target_gpus: Sequence[Device], dim: int = 0) -> tuple[Any, Any]:
    return tuple(zip(*scatter((tuple(inputs), kwargs or {}), target_gpus, dim)))  # type: ignore[return-value]


def gather(outputs: Any, target_device: Device, dim: int = 0) -> Any:
    first = outputs[0]
    if first is None:
        return None
    if isinstance(first, Tensor):
        parts = [output.to(as_device(target_device)) for output in outputs]
        if first.ndim or dim:
            return torch.cat(parts, dim)
        warnings.warn("Each GPU returned a scalar, so the result is a vector of them.", stacklevel=2)
        return torch.stack(parts)
    if isinstance(first, dict):
        if any(len(output) != len(first) for output in outputs):
            raise ValueError("All dicts must have the same number of keys")
        return type(first)((key, gather([output[key] for output in outputs], target_device, dim)) for key in first)
    return _rebuilt(first, (gather(column, target_device, dim) for column in zip(*outputs)))
