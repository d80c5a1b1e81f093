"""`make_tensor`: random test inputs."""

import math
from typing import Any

import torch


def make_tensor(
    *shape: Any,
    dtype: torch.dtype,
    device: str | torch.device,
    low: float | None = None,
    high: float | None = None,
    requires_grad: bool = False,
    noncontiguous: bool = False,
    exclude_zero: bool = False,
    memory_format: Any = None,
) -> torch.Tensor:
    """Uniform values from `[low, high)`, which by default is about `[-9, 9)`, cut to what the dtype holds."""
    size = tuple(shape[0] if len(shape) == 1 and isinstance(shape[0], list | tuple) else shape)
    is_integral = not (dtype.is_floating_point or dtype.is_complex)
    if noncontiguous and memory_format is not None:
        raise ValueError("noncontiguous and memory_format exclude each other")
    if requires_grad and is_integral:
        raise ValueError(f"a tensor of {dtype} cannot require a gradient")
    noncontiguous = noncontiguous and math.prod(size) > 1
    if noncontiguous:
        size = (*size[:-1], 2 * size[-1])

    low, high = _bounds(dtype, is_integral, low, high)
    if is_integral:
        result = torch.randint(math.ceil(low), math.ceil(high), size, device=device, dtype=dtype)
    else:
        result = torch.empty(size, device=device, dtype=torch.float32 if dtype.itemsize == 1 else dtype)
        values = torch.view_as_real(result) if dtype.is_complex else result
        if high - low >= torch.finfo(values.dtype).max:  # the width itself would overflow
            values.uniform_(low / 2, high / 2).mul_(2)
        else:
            values.uniform_(low, high)
        result = result.to(dtype)

    if noncontiguous:
        result = result[..., 1::2]
    elif memory_format is not None:
        result = result.clone(memory_format=memory_format)
    if exclude_zero:
        result[result == 0] = 1 if is_integral else torch.finfo(dtype).tiny
    return result.requires_grad_(requires_grad)


def _bounds(dtype: torch.dtype, is_integral: bool, low: float | None, high: float | None) -> tuple[float, float]:
    least: float
    most: float
    if dtype == torch.bool:
        least, most = 0, 2
    elif is_integral:
        least, most = torch.iinfo(dtype).min, min(torch.iinfo(dtype).max + 1, 2**63 - 1)
    else:
        least, most = torch.finfo(dtype).min, torch.finfo(dtype).max
    low = max(least, -9) if low is None else low
    high = min(most, 9 + is_integral) if high is None else high
    if not (low < high or (low == high and not is_integral)):
        raise ValueError(f"low must be less than high, but they are {low} and {high}")
    if high < least or low >= most:
        raise ValueError(f"{dtype} has no values from {low} to {high}")
    return max(low, least), min(high, most)
