"""The functions that pickles call to rebuild tensors. Their arguments come from files, so they check them."""

from importlib import import_module
from typing import Any

import torch
from torch._helpers import *  # noqa: F403
from torch.storage import TypedStorage, UntypedStorage
from torchless.core.ops import joining, ranges, searching
from torchless.core.primitives.transfer import from_array
from torchless.core.tensor import Tensor, dtypes, math_bits, uninitialised, wrap
from torchless.core.tensor.layout import Layout, strided
from torchless.errors import UnsupportedError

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
        if not getattr(storage, "_grows", False):
            raise RuntimeError(
                f"sizes {size}, strides {stride} and offset {offset} need {needed} bytes, "
                f"and so reach outside their storage of {storage.nbytes()} bytes"
            )
        storage.untyped().resize_(needed)  # scanners and lazy loaders rebuild tensors on empty stand-ins
    return wrap(storage.untyped()._storage, layout, offset)


def _rebuild_tensor(storage: TypedStorage, storage_offset: int, size: Any, stride: Any) -> Tensor:
    return _view(storage, None, storage_offset, size, stride)


def _rebuild_tensor_v2(
    storage: Any,
    storage_offset: int,
    size: Any,
    stride: Any,
    requires_grad: bool,
    backward_hooks: Any,
    metadata: Any = None,
) -> Tensor:
    return _finished(_rebuild_tensor(storage, storage_offset, size, stride), requires_grad, metadata)


def _rebuild_tensor_v3(
    storage: Any,
    storage_offset: int,
    size: Any,
    stride: Any,
    requires_grad: bool,
    backward_hooks: Any,
    dtype: Any,
    metadata: Any = None,
) -> Tensor:
    return _finished(_view(storage, dtype, storage_offset, size, stride), requires_grad, metadata)


def _finished(tensor: Tensor, requires_grad: bool, metadata: Any) -> Tensor:
    if metadata:
        bits = sum(bit for name, bit in math_bits.BY_NAME.items() if metadata.get(name))
        tensor = math_bits.toggled(tensor, bits).detach()
    return tensor.requires_grad_() if requires_grad else tensor


def _rebuild_meta_tensor_no_storage(dtype: Any, size: Any, stride: Any, requires_grad: bool) -> Tensor:
    return uninitialised(_checked_layout(size, stride, 0, dtype, torch.device("meta"))).requires_grad_(requires_grad)


def _rebuild_wrapper_subclass(
    cls: type[Tensor],
    dtype: Any,
    size: Any,
    stride: Any,
    storage_offset: int,
    layout: Any,
    device: Any,
    requires_grad: bool,
) -> Tensor:
    """Its inner tensors follow as attributes, and it goes where `map_location` sends them."""
    if not isinstance(cls, type) or not issubclass(cls, Tensor):
        raise TypeError(f"cannot rebuild a tensor of the type {cls!r}")
    place = import_module("torch.serialization._locations").restored_device(torch.device(device))
    own = _checked_layout(size, stride, storage_offset, dtype, torch.device("meta"))
    return Tensor._make_wrapper_subclass(
        cls, own.shape, own.strides, storage_offset, None, own.dtype, layout, place, False, requires_grad
    )


def _rebuild_device_tensor_from_cpu_tensor(data: Tensor, dtype: Any, device: Any, requires_grad: bool) -> Tensor:
    """Files written on XLA and similar devices hold CPU tensors, and there they stay."""
    if not isinstance(data, Tensor) or data.dtype is not dtype:
        raise RuntimeError(f"a tensor saved on {device} does not hold the {dtype} values that it declares")
    return data.requires_grad_(requires_grad)


def _rebuild_device_tensor_from_numpy(data: Any, dtype: Any, device: Any, requires_grad: bool) -> Tensor:
    """Older files from such devices hold arrays, in float32 where numpy lacks the dtype."""
    return from_array(data).to(dtypes.parse(dtype)).requires_grad_(requires_grad)


_rebuild_xla_tensor = _rebuild_device_tensor_from_numpy


def _rebuild_sparse_tensor(layout: Any, data: Any) -> Tensor:
    """Whether the entries are in order is found again, since ops rely on it."""
    from torch.sparse import from_parts

    if any(isinstance(part, Tensor) and part.numel() > part.untyped_storage().nbytes() for part in data):
        raise RuntimeError("a sparse tensor has more indices or values than their storage")
    if layout is torch.sparse_csr and data[0].dim() == 1:
        starts, columns, values, size = data
        rows = searching.searchsorted(starts[1:], ranges.arange(len(columns), device=columns.device), right=True)
        places, claimed = joining.stack([rows, columns]), True
    elif layout is torch.sparse_coo:
        (places, values, size), claimed = data[:3], any(data[3:4])
    else:
        raise UnsupportedError(f"This file holds {layout} tensors. With PyTorch, make them dense and save it again.")
    made = from_parts(places, values, size)
    made._coalesced |= claimed and bool((made._keys().diff() > 0).all())
    return made.to_sparse(layout=layout)


def _rebuild_nested_tensor(buffer: Tensor, sizes: Tensor, strides: Tensor, storage_offsets: Tensor) -> Tensor:
    from torch.nested import as_nested_tensor

    if any(part.numel() > part.untyped_storage().nbytes() for part in (sizes, strides, storage_offsets)):
        raise RuntimeError("a nested tensor has more sizes than their storage")
    views = zip(storage_offsets.tolist(), sizes.tolist(), strides.tolist(), strict=True)
    members = [_view(buffer.untyped_storage(), buffer.dtype, *view) for view in views]
    if sum(member.numel() for member in members) > buffer.untyped_storage().nbytes():
        raise RuntimeError("a nested tensor has more elements than its storage")
    return as_nested_tensor(members)


def _rebuild_parameter(data: Tensor, requires_grad: bool, backward_hooks: Any) -> Tensor:
    return torch.nn.Parameter(data, requires_grad)


def _rebuild_parameter_with_state(data: Tensor, requires_grad: bool, backward_hooks: Any, state: Any) -> Tensor:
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
