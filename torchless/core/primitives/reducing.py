"""Runs the reduction kernel, in stages where one would be inaccurate or leave the device idle."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from torchless.core.lazy import fusion
from torchless.core.lazy.launch import start
from torchless.core.primitives.pointwise import filled, positions
from torchless.core.tensor import Tensor, allocated, devices, dtypes, empty, uninitialised, viewed, wrap
from torchless.core.tensor.layout import Layout, Shape, packed, strided, wrap_dims
from torchless.core.tensor.shape_caches import shape_cache
from torchless.core.tensor.strides import replaced
from torchless.engine.runtime.device import Launch
from torchless.mappings.kernels.common import reduce_loops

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


def kept_shape(shape: Shape, dims: Shape) -> Shape:
    return tuple(1 if dim in dims else size for dim, size in enumerate(shape))


def positions_along(input: Tensor, dim: int) -> Tensor:
    """0, 1, 2 ... along one dimension, shaped to broadcast with `input`."""
    return positions(input.shape[dim], input.device).view(input.shape[dim], *[1] * (input.ndim - dim - 1))


class _Geometry(NamedTuple):
    result: Layout
    broadcast: Layout  # the result in the input's shape
    values: int  # how many are reduced into one result
    part: int  # how many of them a first stage should combine; 0 if one stage is best


def _part(kind: str, layout: Layout, dims: Shape, dtype: dtypes.dtype, count: int) -> int:
    results, rounds = layout.numel // count, kind == "sum" and dtype._kind in "fc"
    if layout.device is devices.CPU:
        longest = 1 << 14 if rounds else 1 << 18 if results < 16 else count
        return 2048 if count > longest else 0
    innermost = min((dim for dim, size in enumerate(layout.shape) if size > 1), key=layout.strides.__getitem__)
    part = 2048 if innermost in dims else 128  # a block shares a row; a column has one thread
    return part if count > (4 if results < _ENOUGH_RESULTS else 32) * part else 0


@shape_cache
def _geometry(kind: str, layout: Layout, dims: Shape, dtype: dtypes.dtype, keepdim: bool) -> _Geometry:
    kept = packed(kept_shape(layout.shape, dims), dtype, layout.device)
    strides = tuple(0 if dim in dims else stride for dim, stride in enumerate(kept.strides))
    remaining = tuple(size for dim, size in enumerate(layout.shape) if dim not in dims)
    count = math.prod(layout.shape[dim] for dim in dims)
    result = kept if keepdim else packed(remaining, dtype, layout.device)
    part = _part(kind, layout, dims, dtype, count) if layout.numel > 1 and layout.backend is not None else 0
    return _Geometry(result, strided(layout.shape, strides, dtype, layout.device), count, part)


def reduced(
    kind: str, input: Tensor, dims: Shape, dtype: dtypes.dtype, keepdim: bool = True, divisor: float | None = None
) -> Tensor:
    """`sum`, `product`, `max` or `min` over wrapped `dims`. A sum may have a `divisor`. Autograd is not told."""
    layout, broadcast, count, part = _geometry(kind, input._layout, dims, dtype, keepdim)
    if not count:
        return filled(int(kind == "product") if divisor is None else math.nan, layout)
    if part:
        return reduced(kind, _partial_results(kind, input, dims, dtype, part), dims, dtype, keepdim, divisor)
    if input._storage.block and (plan := _plan(kind, broadcast, input._layout, count, divisor is not None)):
        out, numbers = allocated(layout), () if divisor is None else (float(divisor),)
        start(plan, out, input, *numbers)
        return out
    out = uninitialised(layout)
    given = () if divisor is None else (fusion.Number(float(divisor), dtypes.opmath(dtype).to_real()),)
    settings = _settings(kind, broadcast, count)
    fusion.launch(reduce_loops.reduce, [wrap(out._storage, broadcast)], input, *given, **settings)
    return out


def _settings(kind: str, broadcast: Layout, count: int) -> dict[str, Any]:
    long_rows = count >= 128 and broadcast.device is not devices.CPU
    return {"batch": len(broadcast.shape), "kind": kind, "long_rows": long_rows}


@shape_cache
def _plan(kind: str, broadcast: Layout, source: Layout, count: int, divides: bool) -> Launch | None:
    """The short way, for a source that is stored."""
    numbers, settings = [dtypes.opmath(broadcast.dtype).to_real()] * divides, _settings(kind, broadcast, count)
    return fusion.stored_plan(reduce_loops.reduce, broadcast, source, *numbers, work=None, **settings)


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
    parts, length = body.shape[cut : cut + 2]
    partial = reduced(kind, viewed(input, body), (cut + 1, *[dim + (dim > cut) for dim in inside]), precise)
    partial = viewed(partial, replaced(partial._layout, cut + 1, 1))
    if not (rest := layout.shape[cut] - parts * length):
        return partial
    input = input.detach()
    fusion.may_fold_again(input._storage)
    joined = empty(tuple(size + (dim == cut) for dim, size in enumerate(partial.shape)), precise, layout.device)
    joined.narrow(cut, 0, parts).copy_(partial)
    joined.narrow(cut, parts, 1).copy_(reduced(kind, input.narrow(cut, parts * length, rest), (cut, *inside), precise))
    return joined
