"""Looking values up, finding the distinct ones, and counting them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torchless.core.dispatch.state import active
from torchless.core.forms.registry import op
from torchless.core.lazy import fusion
from torchless.core.lazy.generating import filled, positions
from torchless.core.ops.elementwise import common_dtype
from torchless.core.ops.joining import cat
from torchless.core.ops.ranges import linspace
from torchless.core.primitives import return_types
from torchless.core.primitives.ordering import insertion_points, sorted_order
from torchless.core.primitives.pointwise import elementwise, unstored
from torchless.core.tensor import Tensor, devices, dtypes, empty
from torchless.core.tensor.layout import packed
from torchless.mappings.elementwise import rounding
from torchless.mappings.kernels.common.gather_scatter import count_bins

_TALLIED = 1 << 20  # values at a time, since the bin of each takes eight bytes


def _in_common_dtype(first: Any, second: Any) -> list[Tensor]:
    """Two tensors, or a tensor and a number, as tensors of the dtype in which they compare."""
    dtype, device = common_dtype(first, second), (second if isinstance(second, Tensor) else first).device
    if dtype.is_complex:
        raise RuntimeError(f"Unsupported input type encountered for searching: {dtype._label}")
    return [
        operand.detach().to(dtype) if isinstance(operand, Tensor) else filled(operand, packed((), dtype, device))
        for operand in (first, second)
    ]


@op("torch.searchsorted")
def searchsorted(
    sorted_sequence: Tensor,
    input: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    if side not in (None, "left", "right") or (right and side == "left"):
        raise RuntimeError(f"torch.searchsorted(): side must be 'left' or 'right' and agree with right, but got {side}")
    rows, values = _in_common_dtype(sorted_sequence, input)
    if not rows.ndim or (rows.ndim > 1 and (rows.ndim, rows.shape[:-1]) != (values.ndim, values.shape[:-1])):
        raise RuntimeError(
            "torch.searchsorted(): boundaries tensor should be 1 dimension or the first N-1 dimensions of boundaries "
            f"tensor and input value tensor must match, but we got {list(rows.shape)} and {list(values.shape)}"
        )
    if sorter is not None:
        if sorter.shape != rows.shape or sorter.dtype is not dtypes.int64:
            raise RuntimeError("torch.searchsorted(): sorter must be a long tensor of the boundaries' size")
        rows = rows.gather(-1, sorter)
    return insertion_points(rows, values, bool(right) or side == "right", dtypes.int32 if out_int32 else dtypes.int64)


@op("torch.bucketize")
def bucketize(input: Any, boundaries: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    if boundaries.ndim != 1:
        raise RuntimeError(f"boundaries tensor must be 1 dimension, but got dim({boundaries.ndim})")
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)


@op("torch.isin")
def isin(elements: Any, test_elements: Any, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    if any(isinstance(given, Tensor) and given.dtype is dtypes.bool for given in (elements, test_elements)):
        raise RuntimeError("Unsupported input type encountered for isin(): Bool")
    elements, known = _in_common_dtype(elements, test_elements)
    if known.numel() == 1:
        known = known.reshape(())
    elif known.numel():
        known = known.reshape(-1)
        known = known[sorted_order(known)]
        searchable = known.where(known == known, math.inf) if known.dtype.is_floating_point else known
        known = known.take(insertion_points(searchable[:-1], elements, right=False))
    else:
        return filled(invert, packed(elements._layout.shape, dtypes.bool, elements.device))
    return elements != known if invert else elements == known


@op("Tensor.__contains__")
def contains(input: Tensor, element: Any) -> bool:
    if not isinstance(element, Tensor) and dtypes.of_number(type(element)) is None:
        raise RuntimeError(f"Tensor.__contains__ only supports Tensor or scalar, but you passed in a {type(element)}.")
    return bool((input == element).any())


def _distinct(input: Tensor, dim: int | None, sorts: bool, wants_inverse: bool, wants_counts: bool) -> Any:
    """One of each run of equal values, or of equal slices along `dim`."""
    items = input.detach().reshape(-1) if dim is None else input.detach().movedim(input._existing_dim(dim), 0)
    if len(items) and not items.numel():
        raise RuntimeError("There are 0 sized dimensions, and they aren't selected, so unique cannot be applied")
    rows = items.reshape(len(items), math.prod(items.shape[1:]))
    order = positions(len(rows), input.device)
    for column in reversed(rows.unbind(1)) if sorts else ():
        order = sorted_order(column) if rows.shape[1] == 1 else order[sorted_order(column[order])]
    rows = rows[order] if sorts else rows
    starts_run = cat([rows.new_ones(min(len(rows), 1), dtype=dtypes.bool), (rows[1:] != rows[:-1]).any(1)])
    starts = starts_run.nonzero().view(-1)
    values = rows[starts].view(len(starts), *items.shape[1:])
    results = [values if dim is None else values.movedim(0, dim)]
    if wants_inverse:
        inverse = order.new_empty(len(order)).scatter_(0, order, starts_run.cumsum(0) - 1)
        results.append(inverse.view(input.shape) if dim is None else inverse)
    if wants_counts:
        results.append(cat([starts, starts.new_full((1,), len(rows))])[1:] - starts)
    return tuple(results) if len(results) > 1 else results[0]


@op("unique")
def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    return _distinct(input, dim, True, return_inverse, return_counts)


@op("unique_consecutive")
def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    return _distinct(input, dim, False, return_inverse, return_counts)


def _tally(bins: Tensor, count: int, weights: Tensor | None, dtype: dtypes.dtype) -> Tensor:
    """Counting is done in integers, which do not stall at 2 ** 24 as float32 does."""
    if weights is None and bins.device is devices.CPU and len(bins) and not active:
        fusion.launch(count_bins, [counts := empty((count,), dtypes.int64, devices.CPU)], bins)
        return counts.to(dtype)
    addends = bins.new_ones(()).expand(bins.shape) if weights is None else weights.detach().to(dtype)
    totals = addends.new_zeros(count)
    if len(bins) <= _TALLIED:
        return totals.index_add_(0, bins, addends).to(dtype)
    for some, their_addends in zip(bins.split(_TALLIED), addends.split(_TALLIED), strict=True):
        fusion.may_fold_again(bins._storage)
        totals.index_add_(0, some.clone(), their_addends)
    return totals.to(dtype)


def _extremes(values: Tensor) -> list[Any]:
    return cat([values.min()[None], values.max()[None]]).tolist()


@op("bincount")
def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    if minlength < 0:
        raise RuntimeError("minlength should be >= 0")
    if input.shape == (0,):
        return input.new_zeros(minlength, dtype=dtypes.int64)
    if input.ndim != 1 or input.dtype._kind != "i" or (limits := _extremes(input))[0] < 0:
        raise RuntimeError("bincount only supports 1-d non-negative integral inputs.")
    if weights is not None and weights.shape != input.shape:
        raise RuntimeError("weights should be 1-d and have the same length as input")
    dtype = dtypes.int64 if weights is None else dtypes.float32 if weights.dtype is dtypes.float32 else dtypes.float64
    return _tally(unstored(input, dtypes.int64), max(limits[1] + 1, minlength), weights, dtype)


def _outer_edges(name: str, values: Tensor, given: Sequence[float] | None) -> tuple[float, float]:
    low, high = given or (_extremes(values) if values.numel() else (0, 0 if name == "histc" else 1))
    if not (math.isfinite(low) and math.isfinite(high) and low <= high):
        raise RuntimeError(f"torch.{name}: range of [{low}, {high}] is not finite, or its min exceeds its max")
    margin = 0 if low < high else 1 if name == "histc" else 0.5
    return low - margin, high + margin


@op("histc")
def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    if bins <= 0 or not (input.dtype.is_floating_point or (input.dtype._kind == "i" and input.device.type != "cpu")):
        raise RuntimeError(f"torch.histc: bins must be > 0, and the CPU takes only floats; got {bins}, {input.dtype}")
    if input._layout.backend is None:
        return input.new_empty(bins)
    values = input.detach().reshape(-1)
    low, high = _outer_edges("histc", values, None if min == max else (min, max))
    values = unstored(values, values.dtype)
    if values.dtype in (dtypes.float32, dtypes.float64) and bins < 1 << 24:
        return _tally(elementwise(rounding.histogram_bin)(values, low, high, bins), bins + 1, None, input.dtype)[:bins]
    if values.dtype.is_floating_point:
        left, right = values.new_full((), low), values.new_full((), high)
        places = ((values - left) * bins / (right - left)).long()
    else:
        places = (values.long() - int(low)) * bins // (int(high) - int(low))
    places = places.clamp(0, bins - 1).where((values >= low) & (values <= high), bins)
    return _tally(places, bins + 1, None, input.dtype)[:bins]


def _edges(values: Tensor, bins: Any, limits: Sequence[float] | None) -> Tensor:
    if not isinstance(bins, Tensor):
        if bins <= 0:
            raise RuntimeError(f"torch.histogram(): bins must be > 0, but got {bins}")
        return linspace(*_outer_edges("histogram", values, limits), bins + 1, dtype=values.dtype, device=values.device)
    if bins.ndim != 1 or not bins.numel() or bins.dtype is not values.dtype:
        raise RuntimeError("torch.histogram: a bins tensor must be a non-empty vector of the input's dtype")
    return bins.detach().clone()


@op("torch.histogramdd")
def histogramdd(
    input: Tensor, bins: Any, range: Any = None, weight: Tensor | None = None, density: bool = False
) -> Any:
    if input.ndim < 2 or not input.dtype.is_floating_point:
        raise RuntimeError("torch.histogramdd: input tensor should be floating and have at least 2 dimensions")
    columns = input.detach().flatten(0, -2).unbind(1)
    bins = bins if isinstance(bins, tuple | list) else [bins] * len(columns)
    if len(bins) != len(columns) or (range is not None and len(range) != 2 * len(columns)):
        raise RuntimeError(f"torch.histogramdd: expected bins, and two range limits, for {len(columns)} dimensions")
    if weight is not None and (weight.dtype, weight.shape or (1,)) != (input.dtype, input.shape[:-1]):
        raise RuntimeError(
            "torch.histogramdd: weight should have the input's dtype, and its shape without the last size"
        )
    edges = [_edges(column, bins[at], range and range[2 * at : 2 * at + 2]) for at, column in enumerate(columns)]
    shape = [len(bounds) - 1 for bounds in edges]
    places = input.new_zeros(input.shape[:-1].numel(), dtype=dtypes.int64)
    inside, volumes = places == 0, input.new_ones(())
    for column, bounds in zip(columns, edges, strict=True):
        places = places * (len(bounds) - 1) + insertion_points(bounds[1:-1], column, right=True)
        inside = inside & (column >= bounds[0]) & (column <= bounds[-1])
        volumes = volumes[..., None] * (bounds[1:] - bounds[:-1])
    total, weights = math.prod(shape), None if weight is None else weight.reshape(-1)
    counts = _tally(places.where(inside, total), total + 1, weights, input.dtype)[:total].view(shape)
    return return_types.histogramdd((counts / counts.sum() / volumes if density else counts, tuple(edges)))


@op("histogram")
def histogram(
    input: Tensor, bins: Any = 100, *, range: Any = None, weight: Tensor | None = None, density: bool = False
) -> Any:
    weights = None if weight is None else weight.reshape(-1)
    counts, (edges,) = histogramdd(input.reshape(input.numel(), 1), [bins], range, weights, density)
    return return_types.histogram((counts, edges))
