"""Copies with their values repeated, reversed or rotated, and the triangles and diagonals of matrices."""

from __future__ import annotations

import itertools
import operator
from typing import Any

import numpy as np

from torchless.core.autograd import forward, graph
from torchless.core.dispatch.batching import over_dims, with_room_for
from torchless.core.dispatch.primitive import primitive
from torchless.core.forms.registry import op, op_family
from torchless.core.lazy import fusion
from torchless.core.lazy.generating import filled, positions
from torchless.core.lazy.launch import start
from torchless.core.ops.joining import cat
from torchless.core.ops.views import copied_as
from torchless.core.primitives import masks, selection
from torchless.core.primitives.ordering import insertion_points
from torchless.core.primitives.padding import rolled
from torchless.core.primitives.pointwise import elementwise
from torchless.core.primitives.transfer import from_array
from torchless.core.tensor import Tensor, devices, dtypes, memory_formats, uninitialised
from torchless.core.tensor.layout import Layout, Shape, merge_dims, packed, sizes_of, strided, wrap_dim, wrap_dims
from torchless.core.tensor.shape_caches import shape_cache
from torchless.mappings.kernels.common import gather_scatter

_kept = elementwise(gather_scatter.kept)


@op("Tensor.repeat")
def repeat(input: Tensor, *counts: Any, repeats: Any = None) -> Tensor:
    counts = sizes_of(counts if repeats is None else repeats)
    if len(counts) < input.ndim:
        raise RuntimeError("repeat() needs a count for each of the tensor's dimensions")
    shape = (1,) * (len(counts) - input.ndim) + input._layout.shape
    spaced = input.view([part for size in shape for part in (1, size)])
    broadcast = tuple(itertools.chain(*zip(counts, shape, strict=True)))
    return copied_as(spaced, broadcast, tuple(map(operator.mul, counts, shape)))


@op("tile")
def tile(input: Tensor, *counts: Any, dims: Any = None) -> Tensor:
    counts = sizes_of(counts if dims is None else dims)
    return repeat(input, (1,) * (input.ndim - len(counts)) + counts)


def _repeated_positions(repeats: Tensor, output_size: int | None) -> Tensor:
    if repeats.ndim != 1 or repeats.dtype not in (dtypes.int64, dtypes.int32):
        raise RuntimeError("repeat_interleave: repeats must be a 0-dim or 1-dim tensor of int32 or int64")
    if repeats._layout.backend is None:
        if output_size is None:
            raise RuntimeError("cannot repeat_interleave a meta tensor without output_size")
        return repeats.new_empty(output_size)
    least, total = cat([repeats.min()[None], repeats.sum()[None]]).tolist() if len(repeats) else (0, 0)
    if least < 0 or output_size not in (None, total):
        raise RuntimeError("repeats can not be negative, and output_size must be their sum")
    if repeats.is_cpu:
        result = repeats.new_empty(total)
        fusion.launch(gather_scatter.fill_runs, [result], repeats, repeats.cumsum(0), work=4 * total)
        return result
    return insertion_points(repeats.cumsum(0), positions(total, repeats.device), right=True, dtype=repeats.dtype)


@op("repeat_interleave")
def repeat_interleave(
    input: Any = None, repeats: Any = None, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    if input is None or repeats is None:
        return _repeated_positions(repeats if input is None else input, output_size)
    if dim is None:
        input, dim = input.reshape(-1), 0
    shape, dim = input._layout.shape, input._existing_dim(dim)
    if isinstance(repeats, Tensor):
        if repeats.ndim > 1 or repeats.numel() not in (1, shape[dim]):
            raise RuntimeError(f"repeats needs one count, or one for each slice along dim, not {list(repeats.shape)}")
        return input.index_select(dim, _repeated_positions(repeats.expand(shape[dim]), output_size))
    count = operator.index(repeats)
    if count < 0 or output_size not in (None, count * shape[dim]):
        raise RuntimeError("Repeats must be non-negative, and output_size must be the size that they give")
    before, after = shape[:dim], shape[dim + 1 :]
    broadcast = (*before, shape[dim], count, *after)
    return copied_as(input.unsqueeze(dim + 1), broadcast, (*before, shape[dim] * count, *after))


@op("flip")
def flip(input: Tensor, *axes: Any, dims: Any = None) -> Tensor:
    dims = wrap_dims(sizes_of(axes if dims is None else [dims]), input.ndim)
    return input.clone() if input.numel() <= 1 else _flipped(input, dims)


@primitive(
    spelling=lambda input, dims: ("flip", (input, dims), {}),
    backward=lambda result, input, dims: graph.record(result, "Flip", (input, flip, dims)),
    forward=forward.linear,
    batching=over_dims,
)
def _flipped(input: Tensor, dims: Shape) -> Tensor:
    layout, plan = _flipping(input._layout, dims)
    result = uninitialised(layout)
    if plan is not None:
        start(plan, result, input)
    return result


@shape_cache
def _flipping(input: Layout, dims: Shape) -> tuple[Layout, Any]:
    """The result's layout, and the plan unless there is nothing to run."""
    result = memory_formats.like(input, input.dtype, input.device)
    # Only neighbours that run in the same direction can merge.
    signed = [
        tuple(-step if dim in dims else step for dim, step in enumerate(each.strides)) for each in (result, input)
    ]
    shape, both = merge_dims(input.shape, signed, result.order())
    bits, flipped = selection.bits_of(input.dtype), tuple(at for at, step in enumerate(both[0]) if step < 0)
    layouts = [strided(tuple(shape or [1]), tuple(map(abs, each or [0])), bits, input.device) for each in both]
    return result, fusion.stored_plan(gather_scatter.flip, *layouts, batch=None, work=None, dims=flipped)


@op_family("flipud", "fliplr")
def _flip_one(name: str, input: Tensor) -> Tensor:
    if input.ndim <= (dim := 0 if name == "flipud" else 1):
        raise RuntimeError(f"Input must be >= {dim + 1}-d.")
    return flip(input, dim)


@op("Tensor.__reversed__")
def reversed_rows(input: Tensor) -> Tensor:
    return flip(input, 0) if input.ndim else input


@op("rot90")
def rot90(input: Tensor, k: int = 1, dims: Any = (0, 1)) -> Tensor:
    rank = input.ndim
    if len(dims) != 2 or not all(-rank <= dim < rank for dim in dims) or (dims[0] - dims[1]) % rank == 0:
        raise RuntimeError(f"expected two different rotation dims of a tensor with {rank} dims, but got {list(dims)}")
    if k % 2:
        return flip(input, dims[k % 4 == 1]).transpose_(*dims)
    return flip(input, dims) if k % 4 else input.clone(memory_format=memory_formats.contiguous_format)


@op("roll")
def roll(input: Tensor, shifts: Any, dims: Any = ()) -> Tensor:
    shifts, dims = sizes_of([shifts]), sizes_of([() if dims is None else dims])
    if not dims and len(shifts) == 1:
        return roll(input.reshape(-1), shifts, 0).view(input.shape)
    if not shifts or len(shifts) != len(dims):
        raise RuntimeError(
            f"`shifts` required, and shifts and dimensions must align. shifts: {len(shifts)}, dims: {len(dims)}"
        )
    if not input.numel():
        return input.clone()
    return rolled(input, tuple(map(input._existing_dim, dims)), shifts)


@op_family("tril", "tril_", "triu", "triu_")
def _kept_triangle(name: str, input: Tensor, diagonal: int = 0) -> Tensor:
    if input.ndim < 2:
        raise RuntimeError(f"{name}: input tensor must have at least 2 dimensions")
    height, width = input._layout.shape[-2:]
    rows, columns = positions(height, input.device).unsqueeze(1), positions(width, input.device)
    diagonal = max(min(operator.index(diagonal), width), -height)
    return _kept(columns <= rows + diagonal if name == "tril" else columns >= rows + diagonal, input.contiguous())


@op_family("torch.tril_indices", "torch.triu_indices")
def _triangle_indices(
    name: str, row: int, col: int, offset: int = 0, *, dtype: Any = None, device: Any = None, layout: Any = None
) -> Tensor:
    if layout not in (None, memory_formats.LAYOUTS["strided"]):
        raise RuntimeError(f"only support layout=torch.strided, got {layout}")
    place = devices.resolve(device)
    everything = filled(True, packed((row, col), dtypes.bool, devices.CPU if place.type == "meta" else place))
    found = masks.true_coordinates(_kept_triangle(name.removesuffix("_indices"), everything, offset))
    return found.t().to(place, dtype or dtypes.int64)


@op("diag_embed")
def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    side, shape = input.size(-1) + abs(offset), list(input.shape[:-1])
    for dim in sorted(wrap_dim(dim, input.ndim + 1) for dim in (dim1, dim2)):
        shape.insert(dim, side)
    result = with_room_for(filled(0, packed(tuple(shape), input.dtype, input.device)), input)
    result.diagonal(offset, dim1, dim2).copy_(input)
    return result


@op("diag")
def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    if input.ndim not in (1, 2):
        raise RuntimeError(f"diag(): Supports 1D or 2D tensors. Got {input.ndim}D")
    return diag_embed(input, diagonal) if input.ndim == 1 else input.diagonal(diagonal).clone()


@op("diagflat")
def diagflat(input: Tensor, offset: int = 0) -> Tensor:
    return diag_embed(input.reshape(-1), offset)


@op("fill_diagonal_")
def fill_diagonal_(input: Tensor, fill_value: Any, wrap: bool = False) -> Tensor:
    shape = input._layout.shape
    if len(shape) < 2 or (len(shape) > 2 and len(set(shape)) > 1):
        raise RuntimeError("fill_diagonal_ needs a matrix, or more dimensions that are all of equal length")
    for first in range(0, shape[0], shape[1] + 1) if wrap else [0]:
        block = input[first:]
        block.as_strided([min(block.shape)], [sum(block.stride())]).fill_(fill_value)
    return input


@op("torch.combinations")
def combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    if input.ndim != 1 or r < 0:
        raise RuntimeError(f"Expect a 1D vector and a non-negative number, but got shape {list(input.shape)} and {r}")
    if not r:
        return input.new_empty(0)
    choose = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    return input[from_array(np.array(list(choose(range(len(input)), r)), np.int64).reshape(-1, r))]
