"""The signatures and checks of elementwise ops that compare and choose."""

from __future__ import annotations

from typing import Any

import numpy as np

from torchless.core.dispatch.traits import traits
from torchless.core.forms.registry import op
from torchless.core.lazy.observing import warn
from torchless.core.ops.creation import as_tensor
from torchless.core.ops.elementwise import require_tensors
from torchless.core.primitives.pointwise import elementwise
from torchless.core.tensor import Tensor, dtypes
from torchless.core.tensor.limits import finfo, require_fit
from torchless.mappings.elementwise import choosing, comparison
from torchless.mappings.language.declare import everywhere

_where, _masked_fill, _clamp = (
    elementwise(each).of_three for each in (choosing.where, choosing.masked_fill, choosing.clamp)
)
_clamp_min, _clamp_max = (elementwise(each).of_two for each in (choosing.clamp_min, choosing.clamp_max))
_equal = elementwise(comparison.eq).of_two


@op("Tensor.__eq__")
def _equals(input: Tensor, other: Any) -> Tensor:
    """Alone among the comparisons, it takes a numpy array."""
    return _equal(input, as_tensor(other) if isinstance(other, np.ndarray) else other)


@op("torch.where")
def where(condition: Tensor, input: Any = None, other: Any = None, **named: Any) -> Any:
    if named:
        return where(condition, named.pop("self"), other, **named)
    if input is None and other is None:
        return condition.nonzero(as_tuple=True)
    if isinstance(condition, Tensor) and condition._layout.dtype is dtypes.uint8:
        warn("where received a uint8 condition tensor. Use a boolean condition instead.", stacklevel=3)
    result = _where(condition, input, other)
    if result._layout.dtype._kind == "i":
        require_fit(input, result.dtype)
        require_fit(other, result.dtype)
    return result


@op("Tensor.where")
def _where_method(input: Tensor, condition: Tensor, other: Any) -> Any:
    return where(condition, input, other)


@op("masked_fill", "masked_fill_")
@traits(reads_first=True)
def masked_fill(input: Tensor, mask: Tensor, value: Any) -> Tensor:
    if mask._layout.dtype is not dtypes.bool:
        raise RuntimeError(f"masked_fill_ only supports boolean masks, but got mask with dtype {mask.dtype}")
    if isinstance(value, Tensor):
        if value.ndim:
            raise RuntimeError(
                f"masked_fill_ only supports a 0-dimensional value tensor, but got {value.ndim} dimension(s)."
            )
        if value.dtype is not input.dtype and (value.device.type == "cpu" or value.dtype.is_complex):
            require_fit(value.item(), input.dtype)
        value = value if value.device.type == "cpu" else value.to(input.device)
    require_fit(value, input._layout.dtype)
    return _masked_fill(input, mask, value).contiguous()


@op(*everywhere("clamp", "clip"))
def clamp(input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    if min is None and max is None:
        raise RuntimeError("torch.clamp: At least one of 'min' or 'max' must not be None")
    if min is None or max is None:
        result = _clamp_max(input, max) if min is None else _clamp_min(input, min)
    else:
        result = _clamp(input, min, max)
    require_fit(min, result._layout.dtype)
    require_fit(max, result._layout.dtype)
    return result


@op("heaviside", "heaviside_")
def heaviside(input: Tensor, values: Tensor) -> Tensor:
    require_tensors("heaviside", input, values)
    if input.dtype is not values.dtype:
        raise RuntimeError("heaviside is not yet implemented for tensors with different dtypes.")
    return elementwise(choosing.heaviside)(input, values)


@op(*everywhere("nan_to_num"))
def nan_to_num(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    if input.dtype._kind in "bi":
        return input.clone()
    largest = finfo(input.dtype.to_real()).max
    above, below = largest if posinf is None else posinf, -largest if neginf is None else neginf
    return elementwise(choosing.nan_to_num)(input, nan or 0.0, above, below)


@op("isclose")
def isclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    require_tensors("isclose", input, other)
    if input.dtype is not other.dtype:
        raise RuntimeError(f"{input.dtype._label} did not match {other.dtype._label}")
    for name, tolerance in (("rtol", rtol), ("atol", atol)):
        if tolerance < 0:
            raise RuntimeError(f"{name} must be greater than or equal to zero, but got {tolerance}")
    return elementwise(comparison.isclose, equal_nan=bool(equal_nan))(input, other, rtol, atol)
