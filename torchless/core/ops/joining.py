"""Ops that join tensors."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from torchless.core.autograd import graph
from torchless.core.autograd.forward import TangentOf, zeros_for
from torchless.core.dispatch.batching import Batch, shifted
from torchless.core.dispatch.primitive import Function, dispatch, inline_primitive
from torchless.core.dispatch.state import active, diverted, intercepts
from torchless.core.dispatch.traits import autocast
from torchless.core.forms.registry import op, op_family
from torchless.core.lazy import fusion, launch
from torchless.core.lazy.reordering import stored_order
from torchless.core.ops.reshaping import at_least, meshgrid
from torchless.core.ops.views import select
from torchless.core.primitives.padding import padded
from torchless.core.primitives.pointwise import relaid
from torchless.core.tensor import (
    Tensor,
    allocated,
    devices,
    dtypes,
    math_bits,
    memory_formats,
    strides,
    uninitialised,
    wrap,
)
from torchless.core.tensor.layout import SEQUENCES, Layout, Shape, packed, wrap_dim
from torchless.core.tensor.shape_caches import charge, shape_cache
from torchless.engine.runtime.device import Launch
from torchless.mappings.kernels.common.copy_loops import store


def _checked(name: str, tensors: Any) -> Sequence[Tensor]:
    if not isinstance(tensors, SEQUENCES):
        raise TypeError(f"{name}(): argument 'tensors' must be tuple of Tensors, not {type(tensors).__name__}")
    for position, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"expected Tensor as element {position} in argument 0, but got {type(tensor).__name__}")
    if not tensors:
        raise (ValueError if name == "cat" else RuntimeError)(f"{name} expects a non-empty list of Tensors")
    return tensors


def _layouts(name: str, tensors: Any) -> list[Layout]:
    found = [each._layout for each in tensors if isinstance(each, Tensor)] if isinstance(tensors, SEQUENCES) else []
    if not found or len(found) < len(tensors):
        _checked(name, tensors)
    return found


@shape_cache
def _joined(dim: int, *parts: Layout) -> tuple[Layout, int, list[tuple[Layout, int] | None]]:
    """The result, the wrapped dimension, and each part's window and start. Parts of shape (0,) fit anywhere."""
    first = next((part for part in parts if part.shape != (0,)), None)
    for position, part in enumerate(parts):
        if not part.shape:
            raise RuntimeError(f"zero-dimensional tensor (at position {position}) cannot be concatenated")
        devices.require_same(parts[0].device, part.device)
    dtype = functools.reduce(dtypes.promote_types, [part.dtype for part in parts])
    if first is None:
        return packed((0,), dtype, parts[0].device), 0, [None] * len(parts)
    dim = wrap_dim(dim, len(first.shape))
    before, after, starts = first.shape[:dim], first.shape[dim + 1 :], [0]
    for position, part in enumerate(parts):
        if part.shape != (0,) and len(part.shape) != len(first.shape):
            raise RuntimeError(
                f"Tensors must have same number of dimensions: got {len(first.shape)} and {len(part.shape)}"
            )
        if part.shape != (0,) and (part.shape[:dim], part.shape[dim + 1 :]) != (before, after):
            raise RuntimeError(
                f"Sizes of tensors must match except in dimension {dim}. Expected sizes {list(first.shape)} but got "
                f"{list(part.shape)} for tensor number {position} in the list."
            )
        starts.append(starts[-1] + (0 if part.shape == (0,) else part.shape[dim]))
    suggested = {memory_formats.suggested(part) for part in parts}
    format = suggested.pop() if len(suggested) == 1 else None
    result = memory_formats.in_format((*before, starts[-1], *after), dtype, first.device, format)
    windows = [
        None if part.shape == (0,) else (strides.resized(result, dim, part.shape[dim]), start)
        for part, start in zip(parts, starts, strict=False)
    ]
    return result, dim, windows


@shape_cache
def _copies(dim: int, stacks: bool, *parts: Layout) -> tuple[Layout, list[tuple[Layout, int] | None], list[Any]]:
    """The result; each part's window and its offset; and room for the plan that copies each part."""
    for position, part in enumerate(parts if stacks else ()):
        if part.shape != parts[0].shape:
            raise RuntimeError(
                f"stack expects each tensor to be equal size, but got {list(parts[0].shape)} at entry 0 and "
                f"{list(part.shape)} at entry {position}"
            )
    charge(len(parts) // 4)
    layout, dim, windows = _joined(dim, *[strides.unsqueezed(part, dim) if stacks else part for part in parts])
    step = layout.strides[dim]
    places = [at and (strides.dropped(at[0], dim) if stacks else at[0], at[1] * step) for at in windows]
    return layout, places, [None] * len(parts)


def _concatenated(tensors: Sequence[Tensor], layout: Layout, places: Sequence[Any], plans: list[Any]) -> Tensor:
    result = allocated(layout) if layout.backend else uninitialised(layout)
    for at in launch.start_copies(plans, result, places, tensors):
        if place := places[at]:
            tensor, rank = tensors[at], len(place[0].shape)
            if tensor._storage.block and (
                plan := fusion.stored_plan(store, place[0], tensor._layout, batch=rank, work=None)
            ):
                plans[at] = plan
                launch.start(plan, wrap(result._storage, *place), tensor)
            else:
                fusion.launch(store, [wrap(result._storage, *place)], tensor, batch=rank)
    return result


@shape_cache
def _copy_into(part: Layout, steps: Shape, trailing: Shape) -> Launch | None:
    if not part.shape or part.shape[1:] != trailing or part.math_bits:
        return None
    return fusion.stored_plan(store, part.restrided(part.shape, steps), part, batch=part.rank, work=None)


def copy_to_rows(rows: Tensor, dim: int, parts: Sequence[Tensor], at_end: bool) -> Sequence[int]:
    """Copy each part to the start or the end of its row, which `dim` counts, in a new tensor. Returns the positions of
    those that are left to do.
    """
    layout, plans, places = strides.transposed(rows._layout, 0, dim), [], []
    if diverted or graph.tracking(*parts):
        return range(len(parts))
    steps, trailing = layout.strides[1:], layout.shape[2:]
    for at, part in enumerate(parts):
        given = part._layout
        is_alike = given.dtype is layout.dtype and given.device is layout.device
        plans.append(plan := _copy_into(given, steps, trailing) if is_alike else None)
        gap = layout.shape[1] - given.shape[0] if at_end and plan else 0
        places.append((None, at * layout.strides[0] + gap * steps[0]))
    return launch.start_copies(plans, fusion.stored(rows), places, parts)


def _part_of(gradient: Tensor, dim: int, window: tuple[Layout, int] | None) -> Tensor:
    return gradient.narrow(dim, window[1], window[0].shape[dim]) if window else gradient.new_zeros(0)


def _record_cat(result: Tensor, tensors: Sequence[Tensor], dim: int) -> None:
    _, dim, windows = _joined(dim, *[tensor._layout for tensor in tensors])
    graph.record(result, "Cat", *[(tensor, _part_of, dim, at) for tensor, at in zip(tensors, windows, strict=True)])


def _join_tangents(
    call: Function, tangent_of: TangentOf, result: Tensor, tensors: Sequence[Tensor], dim: int
) -> Tensor:
    return call([zeros_for(tangent_of, tensor) for tensor in tensors], dim)


def _cat_each(call: Function, batch: Batch, tensors: Sequence[Tensor], dim: int) -> Tensor:
    parts = [tensor for tensor in tensors if tensor._layout.shape != (0,)] or tensors
    dtype = functools.reduce(dtypes.promote_types, [tensor.dtype for tensor in tensors])
    return call([batch.whole(part) for part in parts], dim + 1).to(dtype)


@op("torch.cat", "torch.concat", "torch.concatenate")
@autocast(cpu="widest")
@inline_primitive("cat.default", backward=_record_cat, forward=_join_tangents, batching=_cat_each)
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if math_bits.in_use and math_bits.found_in(_checked("cat", tensors)):
        tensors = math_bits.resolved(list(tensors))
    layout, places, plans = _copies(dim, False, *_layouts("cat", tensors))
    if active and intercepts(tensors):
        return dispatch(cat.primitive, (tensors, wrap_dim(dim, len(layout.shape)) if any(places) else 0), {})
    if len(layout.shape) == 4 and (order := stored_order(tensors)) and not graph.tracking(*tensors):
        stored = uninitialised(packed(layout.shape, layout.dtype, layout.device, order))
        for tensor, window in zip(tensors, _joined(dim, *_layouts("cat", tensors))[2]):
            if window:
                fusion.launch(store, [stored.narrow(dim, window[1], tensor.shape[dim])], tensor, batch=4)
        return relaid(stored, layout)
    result = _concatenated(tensors, layout, places, plans)
    if graph.tracking(*tensors):
        _record_cat(result, tensors, dim)
    return result


def _record_stack(result: Tensor, tensors: Sequence[Tensor], dim: int) -> None:
    graph.record(result, "Stack", *[(tensor, select, dim, at) for at, tensor in enumerate(tensors)])


def _stack_each(call: Function, batch: Batch, tensors: Sequence[Tensor], dim: int) -> Tensor:
    return call([batch.whole(tensor) for tensor in tensors], shifted(dim, tensors[0], added=1))


@op("torch.stack")
@autocast(cpu="widest")
@inline_primitive("stack", backward=_record_stack, forward=_join_tangents, batching=_stack_each)
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if math_bits.in_use and math_bits.found_in(_checked("stack", tensors)):
        tensors = math_bits.resolved(list(tensors))
    copies = _copies(dim, True, *_layouts("stack", tensors))
    if active and intercepts(tensors):
        return dispatch(stack.primitive, (tensors, dim), {})
    result = _concatenated(tensors, *copies)
    if graph.tracking(*tensors):
        _record_stack(result, tensors, dim)
    return result


@op_family("torch.hstack", "torch.vstack", "torch.row_stack", "torch.dstack")
def _stack_along(name: str, tensors: Sequence[Tensor]) -> Tensor:
    least_rank, dim = {"hstack": (1, 1), "dstack": (3, 2)}.get(name, (2, 0))
    parts = [at_least(least_rank, tensor) for tensor in _checked(name, tensors)]
    return cat(parts, min(dim, parts[0].ndim - 1))


@op("torch.column_stack")
def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    parts = _checked("column_stack", tensors)
    return cat([part if part.ndim > 1 else part.reshape(part.numel(), 1) for part in parts], 1)


@op("torch.block_diag")
def block_diag(*tensors: Tensor) -> Tensor:
    if not tensors:
        return uninitialised(packed((1, 0), dtypes.default, devices.resolve(None)))
    if any(tensor.ndim > 2 for tensor in _checked("block_diag", tensors)):
        raise RuntimeError("torch.block_diag: Input tensors must have 2 or fewer dimensions.")
    blocks = [at_least(2, tensor) for tensor in tensors]
    dtype = functools.reduce(dtypes.promote_types, [block.dtype for block in blocks])
    edges = [0, *itertools.accumulate(block.shape[1] for block in blocks)]
    sides = zip(blocks, itertools.pairwise(edges), strict=True)
    return cat([padded(block.to(dtype), (left,), (edges[-1] - right,)) for block, (left, right) in sides])


@op("torch.cartesian_prod")
def cartesian_prod(*tensors: Tensor) -> Tensor:
    if any(tensor.ndim != 1 for tensor in _checked("cartesian_prod", tensors)):
        raise RuntimeError(f"Expect 1D vectors, but got shapes {[list(tensor.shape) for tensor in tensors]}")
    return tensors[0] if len(tensors) == 1 else stack(meshgrid(*tensors, indexing="ij"), -1).flatten(0, -2)
