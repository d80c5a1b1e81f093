"""Reductions and normalisations that pass over the values where `mask` is false."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _filled(input: Tensor, mask: Tensor | None, neutral: Any, dtype: Any = None) -> Tensor:
    input = input if dtype is None else input.to(dtype)
    return input if mask is None else input.masked_fill(~mask.bool().expand(input.shape), neutral)


def _bound(dtype: torch.dtype, largest: bool) -> Any:
    if dtype.is_floating_point or dtype.is_complex:
        return math.inf if largest else -math.inf
    return largest if dtype is torch.bool else torch.iinfo(dtype).max if largest else torch.iinfo(dtype).min


def _count(input: Tensor, dim: Any, keepdim: bool | None, mask: Tensor | None) -> Tensor:
    return _filled(torch.ones_like(input, dtype=torch.int64), mask, 0).sum(dim, bool(keepdim))


def _inexact(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point or dtype.is_complex else torch.float32


def sum(input: Tensor, dim: Any = None, *, keepdim: bool | None = False, dtype: Any = None, mask: Any = None) -> Tensor:
    return _filled(input, mask, 0).sum(dim, bool(keepdim), dtype=dtype)


def prod(
    input: Tensor, dim: Any = None, *, keepdim: bool | None = False, dtype: Any = None, mask: Any = None
) -> Tensor:
    dims = (dim,) if isinstance(dim, int) else tuple(dim or range(input.ndim or 1))
    result = _filled(input, mask, 1)
    for each in dims:
        result = result.prod(each, True, dtype=dtype)
    return result if keepdim else result.squeeze(dims)


def cumsum(input: Tensor, dim: int, *, dtype: Any = None, mask: Any = None) -> Tensor:
    return _filled(input, mask, 0).cumsum(dim, dtype=dtype or input.dtype)


def cumprod(input: Tensor, dim: int, *, dtype: Any = None, mask: Any = None) -> Tensor:
    return _filled(input, mask, 1).cumprod(dim, dtype=dtype or input.dtype)


def _extreme(find: Callable[..., Tensor], smallest: bool) -> Callable[..., Tensor]:
    def masked(
        input: Tensor, dim: Any = None, *, keepdim: bool | None = False, dtype: Any = None, mask: Any = None
    ) -> Tensor:
        found = find(_filled(input, mask, _bound(input.dtype, smallest)), dim, bool(keepdim))
        return found.to(dtype or input.dtype)  # as in PyTorch, positions too

    return masked


amax, amin = _extreme(torch.amax, smallest=False), _extreme(torch.amin, smallest=True)
argmax, argmin = _extreme(torch.argmax, smallest=False), _extreme(torch.argmin, smallest=True)


def mean(
    input: Tensor, dim: Any = None, *, keepdim: bool | None = False, dtype: Any = None, mask: Any = None
) -> Tensor:
    if _inexact(dtype := dtype or input.dtype) is not dtype:
        raise ValueError(f"mean(): Could not infer output dtype. It must be floating point or complex. Got: {dtype}")
    return sum(input, dim, keepdim=keepdim, dtype=dtype, mask=mask) / _count(input, dim, keepdim, mask)


def median(input: Tensor, dim: int = -1, *, keepdim: bool = False, dtype: Any = None, mask: Any = None) -> Tensor:
    result = _filled(input, mask, math.nan, _inexact(input.dtype)).nanmedian(dim, keepdim).values
    if not input.dtype.is_floating_point and result.isnan().any():
        raise ValueError("a row that is wholly masked has the median NaN, which this dtype cannot hold")
    return result.to(dtype or input.dtype)


def logsumexp(input: Tensor, dim: Any = None, *, keepdim: bool = False, dtype: Any = None, mask: Any = None) -> Tensor:
    values = _filled(input, mask, _bound(input.dtype, False))
    return values.logsumexp(() if dim is None else dim, keepdim).to(dtype or input.dtype)


def logaddexp(
    input: Tensor, other: Tensor, *, dtype: Any = None, input_mask: Any = None, other_mask: Any = None
) -> Tensor:
    result = torch.logaddexp(_filled(input, input_mask, -math.inf), _filled(other, other_mask, -math.inf))
    return result.to(dtype or input.dtype)


def norm(
    input: Tensor,
    ord: float = 2.0,
    dim: Any = None,
    *,
    keepdim: bool | None = False,
    dtype: Any = None,
    mask: Any = None,
) -> Tensor:
    values = _filled(input, mask, math.inf if ord == -math.inf else 0)
    return torch.linalg.vector_norm(values, ord, dim, bool(keepdim), dtype=dtype)


def var(
    input: Tensor,
    dim: Any = None,
    unbiased: bool | None = None,
    *,
    correction: float | None = None,
    keepdim: bool | None = False,
    dtype: Any = None,
    mask: Any = None,
) -> Tensor:
    if unbiased is not None and correction is not None:
        raise AssertionError("Only one of unbiased and correction may be given")
    values = input.to(_inexact(dtype or input.dtype))
    deviations = _filled(values - mean(values, dim, keepdim=True, mask=mask), mask, 0)
    freedom = _count(input, dim, keepdim, mask) - (int(unbiased is not False) if correction is None else correction)
    return ((deviations * deviations.conj()).sum(dim, bool(keepdim)).real / freedom.clamp(min=0)).to(values.dtype)


def std(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return var(input, *args, **kwargs).sqrt()


def softmax(input: Tensor, dim: int, *, dtype: Any = None, mask: Any = None) -> Tensor:
    return _filled(input, mask, -math.inf, dtype).softmax(dim)


def log_softmax(input: Tensor, dim: int, *, dtype: Any = None, mask: Any = None) -> Tensor:
    return _filled(input, mask, -math.inf, dtype).log_softmax(dim)


def softmin(input: Tensor, dim: int, *, dtype: Any = None, mask: Any = None) -> Tensor:
    return softmax(-input.to(dtype or input.dtype), dim, mask=mask)


def normalize(
    input: Tensor, ord: float, dim: int, *, eps: float = 1e-12, dtype: Any = None, mask: Any = None
) -> Tensor:
    return _filled(input, mask, 0) / norm(input, ord, dim, keepdim=True, dtype=dtype, mask=mask).clamp(min=eps)
