"""Runs the reduction kernel, in stages where one would be inaccurate or leave the device idle."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torchless.core.lazy import fusion
from torchless.core.lazy.generating import filled, positions
from torchless.core.lazy.launch import start, start_unary, start_with_number
from torchless.core.primitives.viewing import reshaped_gradient
from torchless.core.tensor import Tensor, allocated, devices, dtypes, empty, uninitialised, viewed, wrap
from torchless.core.tensor.layout import Layout, Shape, packed, strided, wrap_dims
from torchless.core.tensor.shape_caches import shape_cache
from torchless.core.tensor.strides import permuted, replaced
from torchless.engine.runtime.device import Launch
from torchless.mappings.kernels.common import reduce_loops, row_reductions

LONGEST_PLAIN_SUM = 1 << 14  # values that the CPU adds accurately in one stage
_SIDE_BY_SIDE = 32  # short rows, which a first stage takes as one long row
_CACHED = 1 << 12  # values, which may be read in any order
_ENOUGH_RESULTS = 1 << 14  # to keep a GPU busy with one thread or block for each


def reduced_dims(input: Tensor, dim: Any) -> Shape:
    """A `dim` argument, wrapped. No dimensions mean all of them."""
    rank = len(input._layout.shape)
    if type(dim) is int and -rank <= dim < rank:
        return (dim % rank,)
    named = () if dim is None else wrap_dims(dim, rank)
    return named if named and rank else tuple(range(rank))


def count_over(input: Tensor, dims: Shape) -> int:
    return math.prod(map(input._layout.shape.__getitem__, dims))


@shape_cache
def kept_shape(shape: Shape, dims: Shape) -> Shape:
    return tuple(1 if dim in dims else size for dim, size in enumerate(shape))


def as_kept(reduced: Tensor, shape: Shape, dims: Shape) -> Tensor:
    """For a backward rule: a result or its gradient, so that it broadcasts with the input, which has `shape`."""
    return reshaped_gradient(reduced, kept_shape(shape, dims))


def positions_along(input: Tensor, dim: int) -> Tensor:
    """0, 1, 2 ... along one dimension, shaped to broadcast with `input`."""
    return positions(input.shape[dim], input.device).view(input.shape[dim], *[1] * (input.ndim - dim - 1))


class _Geometry(NamedTuple):
    result: Layout
    broadcast: Layout  # the result in the input's shape
    values: int  # how many are reduced into one result
    part: int  # how many of them a first stage should combine; 0 if one stage is best


def _has_few_columns(layout: Layout, dims: Shape) -> bool:
    """Whether many short rows, one after another, are reduced to one row. That would leave vectors mostly empty."""
    inner_first = [dim for dim in reversed(layout.order()) if layout.shape[dim] > 1]
    width = math.prod(layout.shape[dim] for dim in itertools.takewhile(lambda dim: dim not in dims, inner_first))
    rows = next((dim for dim in inner_first if dim in dims), None)
    return (
        1 < width < 16
        and rows is not None
        and layout.shape[rows] >= 256
        and layout.strides[rows] == width
        and layout.numel > 8 * _CACHED
    )


def _part(kind: str, layout: Layout, dims: Shape, dtype: dtypes.dtype, count: int) -> int:
    results, rounds = layout.numel // count, kind == "sum" and dtype._kind in "fc"
    if layout.device is devices.CPU:
        longest = LONGEST_PLAIN_SUM if rounds else 1 << 18 if results < 16 else count
        return _SIDE_BY_SIDE if _has_few_columns(layout, dims) else 2048 if count > longest else 0
    innermost = min((dim for dim, size in enumerate(layout.shape) if size > 1), key=layout.strides.__getitem__)
    part = 2048 if innermost in dims else 128  # a block shares a row; a column has one thread
    return part if count > (4 if results < _ENOUGH_RESULTS else 32) * part else 0


@shape_cache
def _geometry(kind: str, layout: Layout, dims: Shape, dtype: dtypes.dtype, keepdim: bool) -> _Geometry:
    kept = packed(kept_shape(layout.shape, dims), dtype, layout.device)
    steps = tuple(0 if dim in dims else stride for dim, stride in enumerate(kept.strides))
    remaining = tuple(size for dim, size in enumerate(layout.shape) if dim not in dims)
    count = math.prod(layout.shape[dim] for dim in dims)
    result = kept if keepdim else packed(remaining, dtype, layout.device)
    part = _part(kind, layout, dims, dtype, count) if layout.numel > 1 and layout.backend is not None else 0
    return _Geometry(result, strided(layout.shape, steps, dtype, layout.device), count, part)


def reduced(
    kind: str, input: Tensor, dims: Shape, dtype: dtypes.dtype, keepdim: bool = True, divisor: float | None = None
) -> Tensor:
    """`sum`, `product`, `max` or `min` over wrapped `dims`. A sum may have a `divisor`. Autograd is not told."""
    if input._storage.block and (known := _at_once(kind, input._layout, dims, dtype, keepdim, divisor is not None)):
        out = allocated(known[1])
        start_unary(known[0], out, input) if divisor is None else start_with_number(
            known[0], out, input, float(divisor)
        )
        return out
    layout, broadcast, count, part = _geometry(kind, input._layout, dims, dtype, keepdim)
    if not count:
        return filled(int(kind == "product") if divisor is None else math.nan, layout)
    if part:
        return reduced(kind, _partial_results(kind, input, dims, dtype, part), dims, dtype, keepdim, divisor)
    out = uninitialised(layout)
    given = () if divisor is None else (fusion.Number(float(divisor), dtypes.opmath(dtype).to_real()),)
    settings = _settings(kind, broadcast, count)
    fusion.launch(reduce_loops.reduce, [wrap(out._storage, broadcast)], input, *given, **settings)
    return out


def _settings(kind: str, broadcast: Layout, count: int) -> dict[str, Any]:
    long_rows = count >= 128 and broadcast.device is not devices.CPU
    return {"batch": len(broadcast.shape), "kind": kind, "long_rows": long_rows}


@shape_cache
def _at_once(
    kind: str, source: Layout, dims: Shape, dtype: dtypes.dtype, keepdim: bool, divides: bool
) -> tuple[Launch, Layout] | None:
    """The short way, for a source that is stored and takes one stage: the plan, and the result's layout."""
    result, broadcast, count, part = _geometry(kind, source, dims, dtype, keepdim)
    if part or not count:
        return None
    numbers, settings = [dtypes.opmath(broadcast.dtype).to_real()] * divides, _settings(kind, broadcast, count)
    plan = fusion.stored_plan(reduce_loops.reduce, broadcast, source, *numbers, work=None, **settings)
    return plan and (plan, result)


@shape_cache
def _cut(layout: Layout, dims: Shape, part: int) -> tuple[Layout, int, Shape]:
    """The view with one dimension cut into parts, that dimension, and those that lie whole within a part."""
    inner_first = [dim for dim in reversed(layout.order()) if dim in dims]
    inside, run = [], 1
    while run * layout.shape[inner_first[0]] <= part:
        run *= layout.shape[inner_first[0]]
        inside.append(inner_first.pop(0))
    cut, most = inner_first[0], max(part // run, 2)
    size, stride = layout.shape[cut], layout.strides[cut]
    # What is left over takes three more launches, so a slightly shorter part that leaves nothing is better.
    length = next((length for length in range(most, max(most // 2, 1), -1) if not size % length), most)
    return replaced(layout, cut, 1, (size // length, stride * length), (length, stride)), cut, tuple(inside)


def _partial_results(kind: str, input: Tensor, dims: Shape, dtype: dtypes.dtype, part: int) -> Tensor:
    layout, precise = input._layout, dtypes.opmath(dtype)
    body, cut, inside = _cut(layout, dims, part)
    combined = cut + (part != _SIDE_BY_SIDE)  # each part's values, or else those at one place in all parts
    partial = reduced(kind, viewed(input, body), (combined, *[dim + (dim > cut) for dim in inside]), precise)
    partial = viewed(partial, replaced(partial._layout, combined, 1))
    parts, covered = partial._layout.shape[cut], body.shape[cut] * body.shape[cut + 1]
    if not (rest := layout.shape[cut] - covered):
        return partial
    input = input.detach()
    fusion.may_fold_again(input._storage)
    joined = empty(tuple(size + (dim == cut) for dim, size in enumerate(partial.shape)), precise, layout.device)
    joined.narrow(cut, 0, parts).copy_(partial)
    joined.narrow(cut, parts, 1).copy_(reduced(kind, input.narrow(cut, covered, rest), (cut, *inside), precise))
    return joined


def by_rows(
    kernel: Callable[..., None], input: Tensor, dims: Shape, keepdim: bool, *results: dtypes.dtype, **options: Any
) -> list[Tensor] | None:
    """The results of one of `row_reductions`' kernels, or None where that would not pay. Autograd is not told."""
    if input._storage.pending and input._layout.nbytes > fusion.BULKY:
        return None
    if (found := _row_plan(kernel, input._layout, dims, keepdim, *results, **options)) is None:
        return None
    if len(results) == 1:
        start_unary(found[0], out := allocated(found[1][0]), input)
        return [out]
    start(found[0], *(outs := [allocated(layout) for layout in found[1]]), input)
    return outs


@shape_cache
def _row_plan(
    kernel: Callable[..., None], layout: Layout, dims: Shape, keepdim: bool, *results: dtypes.dtype, **options: Any
) -> tuple[Launch, list[Layout]] | None:
    if layout.device is not devices.CPU or len(dims) != 1 or not layout.numel:
        return None
    if layout.shape[dims[0]] > row_reductions.LONGEST or (layout.strides[dims[0]] != 1 and layout.numel > _CACHED):
        return None
    rows = permuted(layout, (*(dim for dim in range(len(layout.shape)) if dim not in dims), *dims))
    outs = [packed(rows.shape[:-1], dtype, layout.device) for dtype in results]
    plan = fusion.stored_plan(kernel, *outs, rows, batch=len(rows.shape) - 1, work=2 * layout.numel, **options)
    assert plan is not None
    return plan, [packed(kept_shape(layout.shape, dims), out.dtype, out.device) if keepdim else out for out in outs]
