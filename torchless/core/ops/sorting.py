"""Sorting, and the statistics that follow from a sorted order."""

from __future__ import annotations

import math
import operator
from typing import Any

from torchless.core.autograd import graph
from torchless.core.dispatch.batching import all_samples
from torchless.core.dispatch.primitive import primitive
from torchless.core.dispatch.state import active
from torchless.core.dispatch.traits import autocast
from torchless.core.forms.registry import op, op_family
from torchless.core.lazy.generating import filled
from torchless.core.primitives import return_types
from torchless.core.primitives.ordering import insertion_points, sorted_order
from torchless.core.primitives.pointwise import copied
from torchless.core.tensor import Tensor, dtypes, memory_formats
from torchless.core.tensor.layout import packed, wrap_dim


def _rows(input: Tensor, dim: int) -> Tensor:
    """A view with `dim` last."""
    return input.transpose(dim, -1) if input.ndim else input.transpose(dim, -1).unsqueeze(0)


def _order(input: Tensor, dim: int, descending: bool, count: int | None = None) -> Tensor:
    if not active and input._layout.rank and dim in (-1, input._layout.rank - 1):
        return sorted_order(input, bool(descending), count)
    order = sorted_order(_rows(input, dim), bool(descending), count)
    return order.transpose(dim, -1) if input.ndim else order.new_zeros(())


def _laid_out_like(input: Tensor, result: Tensor) -> Tensor:
    if not input._layout.dense or input._layout.contiguous:
        return result.contiguous()
    return copied(result, memory_formats.like(input._layout, result.dtype, result.device))


@op("argsort")
def argsort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = False) -> Tensor:
    return _laid_out_like(input, _order(input, dim, descending))


@op("sort")
def sort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = False) -> Any:
    indices = argsort(input, dim, descending)
    return return_types.sort((_laid_out_like(input, input.gather(dim, indices)), indices))


@op("msort")
def msort(input: Tensor) -> Any:
    return sort(input, 0).values


def _require_numbers(name: str, input: Tensor) -> None:
    if input.dtype._kind in "bc":
        raise RuntimeError(f"{name} does not support {input.dtype._label} dtypes")


@op("topk")
def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    _require_numbers("topk", input)
    if not 0 <= operator.index(k) <= (input.size(dim) if input.ndim else 1):
        raise RuntimeError("selected index k out of range")
    indices = _order(input, dim, largest, operator.index(k)).contiguous()
    return return_types.topk((input.gather(dim, indices), indices))


def _rows_to_reduce(name: str, input: Tensor, dim: int) -> Tensor:
    rows = _rows(input.detach(), dim)
    if not rows.shape[-1]:
        raise IndexError(f"{name}(): Expected reduction dim {wrap_dim(dim, input.ndim)} to have non-zero size.")
    return rows


def _picked(name: str, input: Tensor, dim: int, keepdim: bool, choice: Tensor) -> Any:
    """The named result for one position in each row."""
    indices = choice.transpose(dim, -1).contiguous() if input.ndim else choice.view(())
    pair = input.gather(dim, indices), indices
    return return_types.BY_NAME[name](pair if keepdim else [part.squeeze(dim) for part in pair])


@op("kthvalue")
def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    _require_numbers("kthvalue", input)
    rows = _rows_to_reduce("kthvalue", input, dim)
    if not 1 <= k <= rows.shape[-1]:
        raise RuntimeError(f"kthvalue(): selected number k out of range for dimension {wrap_dim(dim, input.ndim)}")
    return _picked("kthvalue", input, dim, keepdim, sorted_order(rows, count=k)[..., -1:])


@op_family("median", "nanmedian")
def _median(name: str, input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    _require_numbers(name, input)
    if dim is None:
        if not input.numel():
            return filled(math.nan, packed((), dtypes.float32, input.device)).to(input.dtype)
        return _overall_median(input, name)
    rows = _rows_to_reduce(name, input, dim)
    length, numbers = rows.shape[-1], (rows == rows).sum(-1, keepdim=True)
    if name == "nanmedian":
        rank = (numbers - 1).clamp(min=0) // 2
    else:  # NaN sorts last, so the first one follows the numbers
        rank = numbers.where(numbers < length, (length - 1) // 2)
    return _picked(name, input, dim, keepdim, sorted_order(rows).gather(-1, rank))


@primitive(
    spelling=lambda input, name: (name, (input,), {}),
    backward=lambda result, input, name: graph.record(result, name, (input, _shared_among_equals, input, result)),
)
def _overall_median(input: Tensor, name: str) -> Tensor:
    return _median(name, input.reshape(-1), 0, False).values.detach()


def _shared_among_equals(gradient: Tensor, input: Tensor, result: Tensor) -> Tensor:
    equal = (input == result) | (input.isnan() & result.isnan())
    return equal * (gradient / equal.sum())


@op("mode")
def mode(input: Tensor, dim: int = -1, keepdim: bool = False) -> Any:
    rows = _rows_to_reduce("mode", input, dim)
    order = sorted_order(rows)
    values = rows.gather(-1, order)
    is_number = values == values
    values = values.where(is_number, math.inf) if values.dtype.is_floating_point else values
    ends = insertion_points(values, values, right=True).minimum(is_number.sum(-1, keepdim=True))
    longest = ((ends - insertion_points(values, values, right=False)) * is_number).argmax(-1, keepdim=True)
    return _picked("mode", input, dim, keepdim, order.gather(-1, (ends.gather(-1, longest) - 1).clamp(min=0)))


def _fractions(name: str, input: Tensor, q: Any) -> Tensor:
    if not input.numel() or input.dtype not in (dtypes.float32, dtypes.float64):
        raise RuntimeError(f"{name}() input tensor must be non-empty, and either float or double dtype")
    fractions = q if isinstance(q, Tensor) else input.new_full((), q)
    if fractions.ndim > 1 or (fractions.dtype, fractions.device) != (input.dtype, input.device):
        raise RuntimeError(f"{name}() q must be a scalar or 1D tensor, of the input's dtype and on its device")
    given = [q] if not isinstance(q, Tensor) else all_samples(q).reshape(-1).tolist() if q.device.type == "cpu" else []
    if not all(0 <= fraction <= 1 for fraction in given):
        raise RuntimeError(f"{name}() q values must be in the range [0, 1]")
    return fractions


@op_family("quantile", "nanquantile")
@autocast(cpu="float32")
def _quantile(
    name: str, input: Tensor, q: Any, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    if interpolation not in ("linear", "lower", "higher", "midpoint", "nearest"):
        raise RuntimeError(f"{name}() can interpolate by linear, lower, higher, midpoint or nearest")
    fractions = _fractions(name, input, q)
    dims = range(input.ndim) if dim is None else [wrap_dim(dim, input.ndim)]
    shape = [1 if axis in dims else size for axis, size in enumerate(input.shape) if keepdim or axis not in dims]
    rows = sort((input if dim is None else input.movedim(dim, -1)).reshape(math.prod(shape), -1)).values
    last, numbers = rows.shape[1] - 1, (rows == rows).sum(1, keepdim=True)
    if name == "nanquantile":
        ranks = fractions.reshape(-1) * (numbers - 1).clamp(min=0)
    else:
        ranks = (fractions.reshape(-1) * last).where(numbers > last, last)
    below = getattr(ranks.detach(), {"higher": "ceil", "nearest": "round"}.get(interpolation, "floor"))()
    result = rows.gather(1, below.long().clamp(max=last))
    if interpolation in ("linear", "midpoint"):
        above = rows.gather(1, ranks.ceil().long().clamp(max=last))
        result = result.lerp(above, 0.5 if interpolation == "midpoint" else ranks - below)
    return result.t().reshape([*fractions.shape, *shape])
