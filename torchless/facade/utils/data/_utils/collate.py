"""Turning samples into batches of tensors, whatever containers hold them."""

import copy
import re
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

import torch

np_str_obj_array_pattern = re.compile("[SaUO]")
default_collate_err_msg_format = (
    "default_collate cannot batch {}. Return tensors, arrays, numbers or text, or pass a collate_fn"
)
Batch = Sequence[Any]
Handlers = dict[Any, Callable[..., Any]]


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
    if isinstance(data, (np.ndarray, np.generic)) and not np_str_obj_array_pattern.search(data.dtype.str):
        return torch.as_tensor(data)
    return _map_contents(default_convert, data)


def collate(batch: Batch, *, collate_fn_map: Handlers | None = None) -> Any:
    """Batch samples field by field, with the handler of a field's own type, or else of the first that fits it."""
    first, handlers = batch[0], collate_fn_map or {}
    for kind in (type(first),) if type(first) in handlers else handlers:
        if isinstance(first, kind):
            return handlers[kind](batch, collate_fn_map=collate_fn_map)
    if isinstance(first, Mapping):
        fields = {key: collate([sample[key] for sample in batch], collate_fn_map=collate_fn_map) for key in first}
        return _like_mapping(first, fields)
    if not isinstance(first, Sequence):
        raise TypeError(default_collate_err_msg_format.format(type(first)))
    if any(len(sample) != len(first) for sample in batch):
        raise RuntimeError("default_collate needs sequences of equal size. Pad them, or pass a collate_fn")
    return _like_sequence(first, [collate(field, collate_fn_map=collate_fn_map) for field in zip(*batch)])


def collate_tensor_fn(batch: Batch, *, collate_fn_map: Handlers | None = None) -> Any:
    return torch.stack(list(batch))


def collate_numpy_array_fn(batch: Batch, *, collate_fn_map: Handlers | None = None) -> Any:
    if np_str_obj_array_pattern.search(batch[0].dtype.str):
        raise TypeError(default_collate_err_msg_format.format(batch[0].dtype))
    return collate([torch.as_tensor(array) for array in batch], collate_fn_map=collate_fn_map)


def collate_float_fn(batch: Batch, *, collate_fn_map: Handlers | None = None) -> Any:
    return torch.tensor(batch, dtype=torch.float64)


def collate_int_fn(batch: Batch, *, collate_fn_map: Handlers | None = None) -> Any:
    return torch.tensor(batch)


def collate_str_fn(batch: Batch, *, collate_fn_map: Handlers | None = None) -> Any:
    return batch


collate_numpy_scalar_fn = collate_int_fn
default_collate_fn_map: Handlers = {
    torch.Tensor: collate_tensor_fn,
    np.ndarray: collate_numpy_array_fn,
    (np.bool_, np.number, np.object_): collate_numpy_scalar_fn,
    float: collate_float_fn,
    int: collate_int_fn,
    str: collate_str_fn,
    bytes: collate_str_fn,
}


def default_collate(batch: Batch) -> Any:
    """Stack samples along a new first dimension. Programs add their own types to `default_collate_fn_map`."""
    return collate(batch, collate_fn_map=default_collate_fn_map)
