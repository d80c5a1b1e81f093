"""Checks attention's operands, and views them so that all have the same batch dimensions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torchless.core.ops.views import as_strided
from torchless.core.primitives.viewing import view_of
from torchless.core.routes.attention import layouts_of
from torchless.core.tensor import devices, dtypes, memory_formats, strides
from torchless.core.tensor.layout import Layout, broadcast_shapes, expanded, packed
from torchless.core.tensor.shape_caches import shape_cache


def check(query: Layout, key: Layout, value: Layout, mask: Layout | None, *others: Layout | None) -> None:
    if not query.dtype is key.dtype is value.dtype or not query.dtype.is_floating_point:
        raise RuntimeError(
            f"Expected query, key, and value to have the same floating dtype, but got {query.dtype}, {key.dtype} and "
            f"{value.dtype}"
        )
    shapes = query.shape, key.shape, value.shape
    if min(map(len, shapes)) < 2 or query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise RuntimeError(f"query, key and value of shapes {shapes} do not fit together")
    if mask is not None and mask.dtype not in (dtypes.bool, dtypes.float32, query.dtype):
        raise RuntimeError(f"attn_mask must be bool, float32 or of the query's dtype, not {mask.dtype}")
    for other in (key, value, mask, *others):
        if other is not None and other.device is not query.device:
            raise devices.mismatch(query.device, other.device)


def group_size(query: Layout, other: Layout) -> int:
    if min(len(query.shape), len(other.shape)) < 3 or query.shape[-3] % other.shape[-3]:
        raise RuntimeError("With enable_gqa, the query's heads must be a multiple of the key's and the value's")
    return query.shape[-3] // other.shape[-3]


def _split_heads(layout: Layout, group: int) -> Layout:
    """Heads that share a key get a dimension of their own, so that the key need not be copied."""
    dim, heads, stride = len(layout.shape) - 3, layout.shape[-3], layout.strides[-3]
    return strides.replaced(layout, dim, 1, (heads // group, stride * group), (group, stride))


@shape_cache
def arranged(grouped: bool, query: Layout, key: Layout, value: Layout, *per_query: Any) -> tuple[list[Any], Layout]:
    check(query, key, value, *per_query)
    group = group_size(query, key) if grouped else 1
    others = [(*other.shape[:-3], 1) if group > 1 else other.shape[:-2] for other in (key, value)]
    rows = *broadcast_shapes(query.shape[:-2], *others), query.shape[-2]
    views = [expanded(query, (*rows, -1)), key, value]
    views += [each and expanded(each, (*rows, size)) for each, size in zip(per_query, (key.shape[-2], -1, 1))]
    if group > 1:
        views = [
            view and (strides.unsqueezed(view, -3) if at in (1, 2) else _split_heads(view, group))
            for at, view in enumerate(views)
        ]
    shape = (*rows, value.shape[-1])
    follows_query = len(shape) == 4 and shape == query.shape and query.strides[-1] == 1  # as PyTorch's fused kernels do
    result = (
        memory_formats.like(query, query.dtype, query.device)
        if follows_query
        else packed(shape, query.dtype, query.device)
    )
    return [view and expanded(view, (*views[0].shape[:-2], -1, -1)) for view in views], result


def broadcast(tensors: Sequence[Any], grouped: bool) -> tuple[list[Any], Layout]:
    """Of a query, a key, a value, a mask, and perhaps spans and slopes. Also gives the layout of the result."""
    views, layout = arranged(grouped, *layouts_of(tensors))
    operands = [
        tensor if view is None or view is tensor._layout else view_of(tensor, view, tensor._offset, as_strided)
        for tensor, view in zip(tensors, views)
    ]
    return operands, layout
