"""The functions that pickles call to rebuild tensors. Their arguments come from files, so they check them."""

from typing import Any

import torch
from torch.storage import TypedStorage, UntypedStorage
from torchless.core.tensor import Tensor, dtypes, uninitialised, wrap
from torchless.core.tensor.layout import Layout, strided

_LARGEST = 2**63 - 1


def _element_size(dtype: dtypes.dtype) -> int:
    return dtype.itemsize


def _checked_layout(size: Any, stride: Any, offset: Any, dtype: Any, device: Any) -> Layout:
    if not isinstance(size, tuple | list) or not isinstance(stride, tuple | list) or len(size) != len(stride):
        raise RuntimeError("a tensor's sizes and strides must be tuples of the same length")
    if not all(type(number) is int and 0 <= number <= _LARGEST for number in (*size, *stride, offset)):
        raise RuntimeError(f"sizes {size}, strides {stride} and offset {offset} must be integers, none negative")
    layout = strided(tuple(size), tuple(stride), dtypes.parse(dtype), device)
    if layout.numel > _LARGEST:
        raise RuntimeError(f"sizes {size} overflow the number of elements")
    return layout


def _view(storage: Any, dtype: Any, offset: int, size: Any, stride: Any) -> Tensor:
    if not isinstance(storage, TypedStorage | UntypedStorage):
        raise TypeError(f"a tensor needs a storage, not {type(storage).__name__}")
    layout = _checked_layout(size, stride, offset, dtype or storage.dtype, storage.device)  # type: ignore[union-attr]
    if layout.numel and (needed := layout.nbytes + offset * layout.dtype.itemsize) > storage.nbytes():
        raise RuntimeError(
            f"sizes {size}, strides {stride} and offset {offset} need {needed} bytes, "
            f"and so reach outside their storage of {storage.nbytes()} bytes"
        )
    return wrap(storage.untyped()._storage, layout, offset)


def _rebuild_tensor(storage: TypedStorage, storage_offset: int, size: Any, stride: Any) -> Tensor:
    return _view(storage, None, storage_offset, size, stride)


def _rebuild_tensor_v2(
    storage: Any, offset: int, size: Any, stride: Any, requires_grad: bool, hooks: Any, metadata: Any = None
) -> Tensor:
    return _rebuild_tensor_v3(storage, offset, size, stride, requires_grad, hooks, None, metadata)


def _rebuild_tensor_v3(
    storage: Any, offset: int, size: Any, stride: Any, requires_grad: bool, hooks: Any, dtype: Any, metadata: Any = None
) -> Tensor:
    tensor = _view(storage, dtype, offset, size, stride)
    if metadata and (metadata.get("conj") or metadata.get("neg")):  # PyTorch had not yet applied these to the values
        if tensor._layout.may_overlap() and tensor.numel() > storage.nbytes():
            raise RuntimeError("a conjugated or negated tensor has more elements than its storage")
        tensor = tensor.conj() if metadata.get("conj") else tensor
        tensor = -tensor if metadata.get("neg") else tensor
    return tensor.requires_grad_() if requires_grad else tensor


def _rebuild_meta_tensor_no_storage(dtype: Any, size: Any, stride: Any, requires_grad: bool) -> Tensor:
    return uninitialised(_checked_layout(size, stride, 0, dtype, torch.device("meta"))).requires_grad_(requires_grad)


def _rebuild_device_tensor_from_cpu_tensor(data: Tensor, dtype: Any, device: Any, requires_grad: bool) -> Tensor:
    """Files written on XLA and similar devices hold CPU tensors, and there they stay."""
    if not isinstance(data, Tensor) or data.dtype is not dtype:
        raise RuntimeError(f"a tensor saved on {device} does not hold the {dtype} values that it declares")
    return data.requires_grad_(requires_grad)


def _rebuild_parameter(data: Tensor, requires_grad: bool, hooks: Any) -> Tensor:
    return torch.nn.Parameter(data, requires_grad)


def _rebuild_parameter_with_state(data: Tensor, requires_grad: bool, hooks: Any, state: Any) -> Tensor:
    return _set_obj_state(torch.nn.Parameter(data, requires_grad), state)


def _set_obj_state(obj: Any, state: Any) -> Any:
    """Restore attributes, given as a dict or as a pair of them. Never a tensor's own fields, such as its offset."""
    for attributes in state if isinstance(state, tuple) else (state,):
        for name, value in (attributes or {}).items():
            if isinstance(obj, Tensor) and hasattr(Tensor, name):
                obj.__dict__.update({name: value})
            else:
                setattr(obj, name, value)
    return obj
