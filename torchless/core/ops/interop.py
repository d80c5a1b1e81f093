"""Tensors to and from numpy, DLPack, buffers and Python numbers."""

from __future__ import annotations

import struct
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from torchless.core.autograd import graph
from torchless.core.dispatch.batching import refused
from torchless.core.dispatch.primitive import dispatch, inline_primitive
from torchless.core.dispatch.state import active, intercepts
from torchless.core.dispatch.traits import without_variants
from torchless.core.forms.registry import op, op_family
from torchless.core.lazy import fusion, observing
from torchless.core.lazy.observing import observers
from torchless.core.primitives.transfer import as_array, to_array
from torchless.core.tensor import Tensor, devices, dtypes, math_bits, wrap
from torchless.core.tensor.layout import Layout, Shape, packed, strided
from torchless.core.tensor.shape_caches import shape_cache
from torchless.core.tensor.storage import borrow

_READERS = {
    dtype: struct.Struct(kind.char).unpack_from for kind, dtype in dtypes.FROM_NUMPY.items() if not dtype.is_complex
}


def numpy_dtype(kind: np.dtype) -> dtypes.dtype:
    if not kind.isnative:
        raise ValueError("the numpy array is not in this machine's byte order; convert it with astype")
    if kind not in dtypes.FROM_NUMPY:
        known = ", ".join(map(str, dtypes.FROM_NUMPY))
        raise TypeError(f"can't convert np.ndarray of type {kind}. The only supported types are: {known}.")
    return dtypes.FROM_NUMPY[kind]


@shape_cache
def _layout_of(shape: Shape, strides: Shape, kind: np.dtype) -> Layout:
    dtype, size = numpy_dtype(kind), kind.itemsize
    if any(stride < 0 or stride % size for stride in strides):
        raise ValueError(
            "A tensor cannot share a numpy array whose strides are negative or not whole elements. "
            "Make a copy of the array with array.copy()."
        )
    return strided(shape, tuple(stride // size for stride in strides), dtype, devices.CPU)


@op("torch.from_numpy")
@without_variants
def from_numpy(array: np.ndarray, /, *, warn: bool = True) -> Tensor:
    if not isinstance(array, np.ndarray):
        raise TypeError(f"expected np.ndarray (got {type(array).__name__})")
    layout, flags = _layout_of(array.shape, array.strides, array.dtype), array.flags
    if warn and not flags.writeable:
        warnings.warn("The given NumPy array is not writable: do not write to this tensor.", stacklevel=3)
    if flags.c_contiguous:
        flat = np.asarray(array).ravel()
    else:
        flat = np.lib.stride_tricks.as_strided(array, (layout.span,), (array.itemsize,))
    return wrap(borrow(flat.view(np.uint8)), layout)


@op("torch.frombuffer")
@without_variants
def frombuffer(buffer: Any, *, dtype: Any, count: int = -1, offset: int = 0, requires_grad: bool = False) -> Tensor:
    dtype, memory = dtypes.parse(dtype), np.frombuffer(buffer, np.uint8)
    if not count or not 0 <= offset < len(memory):
        raise ValueError(f"count ({count}) must not be 0, and offset ({offset}) must lie in the {len(memory)} bytes")
    available, rest = divmod(len(memory) - offset, dtype.itemsize)
    if count > available or (count < 0 and rest):
        raise ValueError(f"a buffer of {len(memory)} bytes from offset {offset} does not hold {count} of {dtype}")
    layout = packed((available if count < 0 else count,), dtype, devices.CPU)
    result = wrap(borrow(memory[offset : offset + layout.nbytes]), layout)
    return result.requires_grad_() if requires_grad else result


@op("Tensor.numpy")
@without_variants
def numpy(input: Tensor, *, force: bool = False) -> np.ndarray:
    if force:
        input = math_bits.resolved(input.detach().cpu())
    if input._layout.device is not devices.CPU:
        raise TypeError(
            f"can't convert {input.device} device type tensor to numpy. "
            "Use Tensor.cpu() to copy the tensor to host memory first."
        )
    if graph.tracking(input):
        raise RuntimeError("Can't call numpy() on Tensor that requires grad. Use tensor.detach().numpy() instead.")
    if input._layout.math_bits:
        kind, remedy = ("conjugate", "resolve_conj") if input.is_conj() else ("negative", "resolve_neg")
        raise RuntimeError(f"Can't call numpy() on Tensor that has {kind} bit set. Use tensor.{remedy}().numpy().")
    if input._layout.dtype._numpy is None:
        raise TypeError(f"Got unsupported ScalarType {input.dtype._label}")
    if observers and (value := observing.read(numpy, input)) is not NotImplemented:
        return value
    if input._layout.numel:
        fusion.expose(input._storage)
        input._storage.fix()
    return as_array(input)


@op("Tensor.__array__")
@without_variants
def array(input: Tensor, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    return np.asarray(numpy(input), dtype) if copy is None else np.array(numpy(input), dtype, copy=copy)


@op("Tensor.__array_wrap__")
@without_variants
def wrap_array(input: Tensor, array: np.ndarray, context: Any = None, return_scalar: bool = False) -> Tensor:
    return from_numpy(array.astype(np.uint8) if array.dtype == bool else array)


@op("Tensor.tolist")
@without_variants
def tolist(input: Tensor) -> Any:
    if observers and (value := observing.read(tolist, input)) is not NotImplemented:
        return value
    layout = input._layout
    return (as_array(input) if layout.device is devices.CPU and layout.dtype._numpy else to_array(input)).tolist()


def _overwrite_each(input: Tensor, function: Callable[..., Any], *others: Tensor) -> Tensor:
    if input.device is not devices.CPU:
        raise TypeError("apply_ and map_ are only implemented on CPU tensors")
    if graph.requires_grad(input):
        raise RuntimeError("Can't call apply_() or map_() on a tensor that requires grad. Detach it first.")
    columns = [tolist(tensor.expand(input.shape).reshape(-1)) for tensor in (input, *others)]
    return input.copy_(input.new_tensor(list(map(function, *columns))).view(input.shape))


@op("Tensor.apply_")
@without_variants
def apply_(input: Tensor, callable: Callable[..., Any]) -> Tensor:
    return _overwrite_each(input, callable)


@op("Tensor.map_")
@without_variants
def map_(input: Tensor, tensor: Tensor, callable: Callable[..., Any]) -> Tensor:
    return _overwrite_each(input, callable, tensor)


@op("Tensor.item")
@without_variants
@inline_primitive(
    "_local_scalar_dense", batching=refused("a sample has no one value, so .item() and `if` cannot read it")
)
def item(input: Tensor) -> Any:
    layout = input._layout
    if layout.numel != 1:
        raise RuntimeError(f"a Tensor with {layout.numel} elements cannot be converted to Scalar")
    if active and intercepts(input):
        return dispatch(item.primitive, (input,), {})
    if observers and (value := observing.read(item, input)) is not NotImplemented:
        return value
    if layout.device is devices.CPU and not layout.math_bits and (read := _READERS.get(layout.dtype)):
        block = input._storage.block or fusion.materialise(input._storage)
        return read(block.array, input._offset * layout.dtype.itemsize)[0]
    if layout.backend is None:
        raise RuntimeError("Tensor.item() cannot be called on meta tensors")
    return to_array(input).item()


@op("is_nonzero", "Tensor.__bool__")
@without_variants
def is_nonzero(input: Tensor) -> bool:
    if (count := input._layout.numel) != 1:
        raise RuntimeError(
            f"Boolean value of Tensor with {'more than one value' if count else 'no values'} is ambiguous"
        )
    return bool(item(input))


@op_family("Tensor.__complex__", "Tensor.__float__", "Tensor.__int__")
@without_variants
def _to_number(kind: str, input: Tensor) -> complex:
    if input._layout.numel != 1:
        raise ValueError("only one element tensors can be converted to Python scalars")
    if kind == "complex":
        return complex(item(input))
    if (value := item(input)).imag:
        raise RuntimeError("value cannot be converted to type double without overflow")
    return float(value.real) if kind == "float" else int(value.real)


@op("Tensor.__index__")
@without_variants
def to_index(input: Tensor) -> int:
    if input._layout.dtype._kind not in "bi" or input._layout.numel != 1:
        raise TypeError("a tensor is an index only if it holds exactly one integer")
    return int(item(input))


@op("Tensor.__format__")
@without_variants
def format_value(input: Tensor, format_spec: str) -> str:
    if type(input) is Tensor and not input.ndim and input.device is not devices.META:
        return format(item(input), format_spec)
    return object.__format__(input, format_spec)
