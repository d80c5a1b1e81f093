"""Variances, covariances and correlations."""

from __future__ import annotations

from typing import Any

from torchless.core.autograd.graph import record
from torchless.core.dispatch.batching import all_samples, over_dims
from torchless.core.dispatch.primitive import primitive
from torchless.core.forms.registry import op, op_family
from torchless.core.lazy.observing import warn
from torchless.core.ops.reductions import total
from torchless.core.primitives.pointwise import elementwise, unstored
from torchless.core.primitives.reducing import count_over, kept_shape, reduced, reduced_dims
from torchless.core.tensor import Tensor, devices, dtypes
from torchless.core.tensor.layout import Shape
from torchless.mappings.kernels.common import moments


def moments_dtype(input: Tensor) -> dtypes.dtype:
    """Double precision on the CPU, as in PyTorch. On a GPU that is slow, or absent."""
    dtype = input._layout.dtype
    if input._layout.device is not devices.CPU:
        return dtypes.opmath(dtype)
    return dtypes.complex128 if dtype.is_complex else dtypes.float64


def _dispersion_in_aten(input: Tensor, dims: Shape, name: str, keepdim: bool, correction: float) -> Any:
    if input.ndim and not dims:
        return None
    return f"{name}.correction", (input, dims), {"correction": correction, "keepdim": bool(keepdim)}


@primitive(spelling=_dispersion_in_aten, batching=over_dims)
def _dispersion(input: Tensor, dims: Shape, name: str, keepdim: bool, correction: float) -> Any:
    """The variance, or its root if `name` starts with `std`. If `name` ends in `mean`, that follows."""
    layout, precise, count = input._layout, moments_dtype(input), count_over(input, dims)
    real, root = precise.to_real(), name.startswith("std")
    values, first, reach = unstored(input, layout.dtype), None, None
    if layout.numel and precise is dtypes.opmath(layout.dtype):  # no wider dtype, so shift and scale the values
        first = input.as_strided(kept_shape(layout.shape, dims), layout.strides).to(precise)
        if real is not dtypes.float64:
            reach = reduced("max", elementwise(moments.reach_of)(values, first), dims, real)
    offsets = input if first is None else elementwise(moments.offset)(values, first, reach)
    offset = reduced("sum", offsets, dims, precise, True, count)
    squares = elementwise(moments.squared_deviation)(values, first, reach, offset)
    result = reduced("sum", squares, dims, real, keepdim, max(count - correction, 0))
    if reach is not None:
        result = elementwise(moments.unscaled_dispersion, root=root)(result, reach.view(result.shape))
    elif root:
        result = result.sqrt()
    result = result.to(layout.dtype.to_real())
    if not name.endswith("mean"):
        return result
    if reach is None:
        mean = offset if first is None else first + offset
    else:
        plain = reduced("sum", input, dims, precise, True, count)
        mean = elementwise(moments.unscaled_mean)(offset, first, reach, plain)
    return result, mean.to(layout.dtype).contiguous().view(result.shape)


@_dispersion.backward
def _record_dispersion(results: Any, input: Tensor, dims: Shape, name: str, keepdim: bool, correction: float) -> None:
    result, mean = results if name.endswith("mean") else (results, None)
    record(
        result, name, (input, _dispersion_gradient, dims, correction, input, result if name.startswith("std") else None)
    )
    if mean is not None:
        record(mean, name, (input, _mean_gradient, input._layout.shape, dims, count_over(input, dims)))


def _dispersion_gradient(gradient: Tensor, dims: Shape, correction: float, input: Tensor, deviation: Any) -> Tensor:
    precise, kept, count = dtypes.opmath(input.dtype), kept_shape(input._layout.shape, dims), count_over(input, dims)
    centred = input - total(input, dims, moments_dtype(input), True, count).to(precise)
    share = gradient.reshape(kept).to(precise.to_real()) / max(count - correction, 0)
    if deviation is None:
        return centred * (share * 2)
    is_flat = (deviation := deviation.reshape(kept)) == 0
    return centred / deviation.masked_fill(is_flat, 1) * share.masked_fill(is_flat, 0)


def _mean_gradient(gradient: Tensor, shape: Shape, dims: Shape, count: int) -> Tensor:
    return (gradient.reshape(kept_shape(shape, dims)) / count).expand(shape)


@op_family("var", "std", "torch.var_mean", "torch.std_mean")
def _checked_dispersion(
    name: str,
    input: Tensor,
    dim: Any = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    if input.dtype._kind in "bi":
        raise RuntimeError(f"{name} only supports floating point and complex dtypes")
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    if unbiased is not None and correction is not None:
        raise TypeError(f"{name}() received an invalid combination of arguments - got both unbiased and correction")
    dims, lost = reduced_dims(input, dim), int(unbiased is None or unbiased) if correction is None else correction
    if count_over(input, dims) <= lost:
        warn(f"{name}(): degrees of freedom is <= 0.", stacklevel=2)
    return _dispersion(input, dims, name, keepdim, lost)


def _check_weights(name: str, weights: Tensor, kind: str, observations: int) -> None:
    if weights.ndim > 1 or weights.numel() != observations:
        raise RuntimeError(f"cov(): expected {name} to have one value for each of the {observations} observations")
    if weights.dtype._kind != kind:
        raise RuntimeError(f"cov(): expected {name} to have {'integral' if kind == 'i' else 'floating point'} dtype")
    if observations and not weights.is_meta and all_samples(weights).min().item() < 0:
        raise RuntimeError(f"cov(): {name} cannot be negative")


@op("cov")
def cov(
    input: Tensor, *, correction: int = 1, fweights: Tensor | None = None, aweights: Tensor | None = None
) -> Tensor:
    if input.ndim > 2 or input.dtype is dtypes.bool:
        raise RuntimeError(f"cov(): expected numbers in two or fewer dimensions, but got {input.ndim}D {input.dtype}")
    rows = input if input.ndim == 2 else input.reshape(1, input.numel())
    count = rows.shape[1]
    weights = rows.new_ones(count, dtype=dtypes.int64)
    for name, given, kind in (("fweights", fweights, "i"), ("aweights", aweights, "f")):
        if given is not None:
            _check_weights(name, given, kind, count)
            weights = weights * given
    weight = weights.sum()
    if count and (fweights is not None or aweights is not None) and not input.is_meta and not all_samples(weight).all():
        raise RuntimeError("cov(): weights sum to zero, can't be normalized")
    lost = correction if aweights is None or not correction else correction * (weights * aweights).sum() / weight
    centred = rows - (rows * weights).sum(1, keepdim=True) / weight
    return (centred.mm((centred * weights).t().conj()) / (weight - lost).clamp(min=0)).squeeze()


@op("corrcoef")
def corrcoef(input: Tensor) -> Tensor:
    covariance = cov(input)
    if not covariance.ndim:
        return covariance / covariance
    deviation = covariance.diagonal().real.sqrt()
    correlation = covariance / deviation.unsqueeze(1) / deviation
    if correlation.dtype.is_complex:
        return correlation.real.clamp(-1, 1) + 1j * correlation.imag.clamp(-1, 1)
    return correlation.clamp(-1, 1)
