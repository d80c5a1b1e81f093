"""New tensors."""

from typing import Any

import numpy as np

from torchless.core import devices, dtypes
from torchless.core.dispatch import op
from torchless.core.layout import packed, sizes_of, strided
from torchless.core.pointwise import filled, positions
from torchless.core.tensor import Tensor, uninitialised
from torchless.core.transfer import from_array


@op("torch.empty")
def empty(*size: Any, dtype: Any = None, device: Any = None) -> Tensor:
    return uninitialised(packed(sizes_of(size), dtype or dtypes.default, devices.resolve(device)))


@op("torch.full")
def full(size: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Tensor:
    return filled(fill_value, packed(tuple(size), dtype or dtypes.of_number(type(fill_value)), devices.resolve(device)))


@op("torch.zeros")
def zeros(*size: Any, dtype: Any = None, device: Any = None) -> Tensor:
    return full(sizes_of(size), 0.0, dtype=dtype, device=device)


@op("torch.ones")
def ones(*size: Any, dtype: Any = None, device: Any = None) -> Tensor:
    return full(sizes_of(size), 1.0, dtype=dtype, device=device)


@op("Tensor.new_zeros")
def new_zeros(input: Tensor, *size: Any, dtype: Any = None) -> Tensor:
    return zeros(*size, dtype=dtype or input.dtype, device=input.device)


@op("Tensor.new_ones")
def new_ones(input: Tensor, *size: Any, dtype: Any = None) -> Tensor:
    return ones(*size, dtype=dtype or input.dtype, device=input.device)


@op("Tensor.new_empty_strided")
def new_empty_strided(input: Tensor, size: Any, stride: Any) -> Tensor:
    return uninitialised(strided(tuple(size), tuple(stride), input.dtype, input.device))


@op("torch.arange")
def arange(end: int, *, dtype: Any = None, device: Any = None) -> Tensor:
    return positions(end, devices.resolve(device)).to(dtype or dtypes.int64)


@op("torch.tensor")
def tensor(data: Any, *, dtype: Any = None, device: Any = None) -> Tensor:
    values = np.array(data)
    is_python_float = values.dtype == np.float64 and not isinstance(data, np.ndarray)
    return from_array(values, dtype or (dtypes.default if is_python_float else None), devices.resolve(device))
