"""Turning samples into batches of tensors, whatever containers hold them."""

import copy
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

import torch

_NON_NUMERIC_KINDS = "SUO"


def _like_mapping(model: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    try:
        if not isinstance(model, MutableMapping):
            return type(model)(items)  # type: ignore[call-arg]
        # A copy keeps the attributes of classes such as transformers' BatchEncoding.
        result = copy.copy(model)
        result.update(items)
    except TypeError:
        return items
    return result


def _like_sequence(model: Sequence[Any], items: list[Any]) -> Any:
    if isinstance(model, tuple):
        return type(model)(*items) if hasattr(model, "_fields") else items
    try:
        return type(model)(items)  # type: ignore[call-arg]
    except TypeError:
        return items


def _map_contents(function: Callable[[Any], Any], data: Any) -> Any:
    if isinstance(data, Mapping):
        return _like_mapping(data, {key: function(data[key]) for key in data})
    if isinstance(data, Sequence) and not isinstance(data, (str, bytes)):
        return _like_sequence(data, [function(item) for item in data])
    return data


def default_convert(data: Any) -> Any:
    """Replace numpy's arrays and scalars in one sample by tensors."""
    if isinstance(data, (np.ndarray, np.generic)) and data.dtype.kind not in _NON_NUMERIC_KINDS:
        return torch.as_tensor(data)
    return _map_contents(default_convert, data)


def pin(data: Any) -> Any:
    return data.pin_memory() if hasattr(data, "pin_memory") else _map_contents(pin, data)


def default_collate(batch: Sequence[Any]) -> Any:
    """Stack samples along a new first dimension, field by field."""
    first = batch[0]
    if isinstance(first, torch.Tensor):
        return torch.stack(list(batch))
    if isinstance(first, (str, bytes)):
        return batch
    if isinstance(first, np.ndarray) and first.dtype.kind not in _NON_NUMERIC_KINDS:
        return torch.stack([torch.as_tensor(array) for array in batch])
    if isinstance(first, float):
        return torch.tensor(batch, dtype=torch.float64)
    if isinstance(first, (int, np.number, np.bool_)):
        return torch.tensor(batch)
    if isinstance(first, Mapping):
        return _like_mapping(first, {key: default_collate([sample[key] for sample in batch]) for key in first})
    if isinstance(first, Sequence):
        if any(len(sample) != len(first) for sample in batch):
            raise RuntimeError("default_collate needs sequences of equal size. Pad them, or pass a collate_fn")
        return _like_sequence(first, [default_collate(field) for field in zip(*batch, strict=True)])
    found = first.dtype if isinstance(first, np.ndarray) else type(first)
    raise TypeError(
        f"default_collate cannot batch {found}. Return tensors, arrays, numbers or text, or pass a collate_fn"
    )
