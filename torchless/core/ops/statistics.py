"""Variances, covariances and correlations."""

from __future__ import annotations

import warnings
from typing import Any

from torchless.core.dispatch.batching import all_samples
from torchless.core.forms.registry import op
from torchless.core.ops.reductions import total
from torchless.core.primitives.pointwise import elementwise
from torchless.core.primitives.reducing import count_over, reduced_dims
from torchless.core.tensor import Tensor, dtypes
from torchless.mappings.kernels.common import reduce_loops


def _dispersion_and_mean(
    name: str, input: Tensor, dim: Any, unbiased: bool | None, keepdim: bool, correction: float | None
) -> tuple[Tensor, Tensor]:
    """The variance, or its root if `name` starts with `std`, and the unrounded mean with its dimensions kept."""
    if input.dtype._kind in "bi":
        raise RuntimeError(f"{name} only supports floating point and complex dtypes")
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    if unbiased is not None and correction is not None:
        raise TypeError(f"{name}() received an invalid combination of arguments - got both unbiased and correction")
    dims, values = reduced_dims(input, dim), input.to(dtypes.computed(input.dtype))
    count = count_over(input, dims)
    freedom = count - (correction if correction is not None else unbiased is None or unbiased)
    if freedom <= 0:
        warnings.warn(f"{name}(): degrees of freedom is <= 0.", stacklevel=2)
    mean = total(values, dims, values.dtype, True, count)
    squares = elementwise(reduce_loops.squared_distance)(values, mean)
    variance = total(squares, dims, squares.dtype, keepdim, max(freedom, 0))
    dispersion = elementwise(reduce_loops.root)(variance) if name.startswith("std") else variance
    return dispersion.to(input.dtype.to_real()), mean


def _serve(name: str) -> None:
    def dispersion(
        input: Tensor,
        dim: Any = None,
        unbiased: bool | None = None,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        result, mean = _dispersion_and_mean(name, input, dim, unbiased, keepdim, correction)
        return (result, mean.view(result.shape).to(input.dtype)) if name.endswith("mean") else result

    op(f"torch.{name}" if name.endswith("mean") else name)(dispersion)


for _name in ("var", "std", "var_mean", "std_mean"):
    _serve(_name)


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
