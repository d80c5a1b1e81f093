"""The basic views. None of them moves a value."""

import operator
from typing import Any

from torchless.core.autograd.view_gradients import view_of
from torchless.core.forms.registry import op
from torchless.core.primitives.pointwise import copied
from torchless.core.tensor import Tensor, dtypes, strides, wrap
from torchless.core.tensor.layout import Layout, Shape, expanded, packed, sizes_of, strided, wrap_dim, wrap_dims


@op("Tensor.view")
def view(input: Tensor, *sizes: Any, size: Any = None, dtype: Any = None) -> Tensor:
    if dtype is not None or (len(sizes) == 1 and isinstance(sizes[0], dtypes.dtype | type)):
        return _reinterpreted(input, dtypes.parse(dtype or sizes[0]))
    if (layout := strides.reshaped(input._layout, sizes_of(sizes if size is None else size))) is None:
        raise RuntimeError(
            "view size is not compatible with input tensor's size and stride (at least one dimension spans across two "
            "contiguous subspaces). Use .reshape(...) instead."
        )
    return view_of(input, layout, input._offset, view, layout.shape)


def _reinterpreted(input: Tensor, dtype: dtypes.dtype) -> Tensor:
    layout, old, new = input._layout, input.dtype.itemsize, dtype.itemsize
    shape, steps = list(layout.shape), list(layout.strides)
    if old != new:
        if not shape or steps[-1] != 1:
            raise RuntimeError(
                f"self.stride(-1) must be 1 to view {input.dtype._label} as {dtype._label} (different element sizes)"
            )
        if any(count * old % new for count in (shape[-1], input._offset, *steps[:-1])):
            raise RuntimeError(
                f"sizes, strides and offset must be divisible by {new // old} to view {input.dtype._label} as "
                f"{dtype._label}"
            )
        shape[-1], steps = shape[-1] * old // new, [*(step * old // new for step in steps[:-1]), 1]
    return wrap(input._storage, strided(tuple(shape), tuple(steps), dtype, layout.device), input._offset * old // new)


@op("reshape")
def reshape(input: Tensor, *sizes: Any, shape: Any = None) -> Tensor:
    shape, own = sizes_of(sizes if shape is None else shape), input._layout
    if (layout := strides.reshaped(own, shape)) is None:
        return copied_as(input, own.shape, strides.inferred(shape, own.numel))
    return view_of(input, layout, input._offset, view, layout.shape)


def copied_as(input: Tensor, spread: Shape, shape: Shape) -> Tensor:
    """`input` broadcast to `spread`, as a new tensor of `shape`."""
    dtype, device = input._layout.dtype, input._layout.device
    result = view_of(copied(input, packed(spread, dtype, device)), packed(shape, dtype, device), 0, view, shape)
    result._base = None
    return result


@op("flatten")
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    shape = input._layout.size
    start, end = wrap_dim(start_dim, len(shape)), wrap_dim(end_dim, len(shape))
    if start > end:
        raise RuntimeError("flatten() has invalid args: start_dim cannot come after end_dim")
    return (
        input
        if start == end and shape
        else reshape(input, *shape[:start], shape[start : end + 1].numel(), *shape[end + 1 :])
    )


@op("unflatten")
def unflatten(input: Tensor, dim: int, sizes: Any) -> Tensor:
    if not sizes or not input.ndim:
        raise RuntimeError("unflatten: sizes must be non-empty, and the tensor must have a dimension")
    shape, dim = input._layout.shape, wrap_dim(dim, input.ndim)
    return view(input, *shape[:dim], *strides.inferred(sizes_of(sizes), shape[dim]), *shape[dim + 1 :])


@op("permute")
def permute(input: Tensor, *order: Any, dims: Any = None) -> Tensor:
    dims = sizes_of(order if dims is None else dims)
    return view_of(input, strides.permuted(input._layout, dims), input._offset, permute, dims)


@op("transpose", "swapdims")
def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    return view_of(input, strides.transposed(input._layout, dim0, dim1), input._offset, transpose, dim0, dim1)


@op("t")
def t(input: Tensor) -> Tensor:
    if input.ndim > 2:
        raise RuntimeError(f"t() expects a tensor with <= 2 dimensions, but self is {input.ndim}D")
    return transpose(input, 0, -1)


@op("movedim", "moveaxis")
def movedim(input: Tensor, source: Any, destination: Any) -> Tensor:
    moved, places = wrap_dims(source, input.ndim), wrap_dims(destination, input.ndim)
    if len(moved) != len(places):
        raise RuntimeError(
            "movedim: Invalid source or destination dims: source and destination should have as many dims"
        )
    placed, rest = dict(zip(places, moved, strict=True)), (dim for dim in range(input.ndim) if dim not in moved)
    return permute(input, [placed[dim] if dim in placed else next(rest) for dim in range(input.ndim)])


@op("Tensor.expand", "broadcast_to")
def expand(input: Tensor, *sizes: Any, size: Any = None) -> Tensor:
    shape = sizes_of(sizes if size is None else size)
    return view_of(input, expanded(input._layout, shape), input._offset, expand, shape)


@op("unsqueeze")
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    return view_of(input, strides.unsqueezed(input._layout, dim), input._offset, unsqueeze, dim)


@op("squeeze")
def squeeze(input: Tensor, *dims: Any, dim: Any = None) -> Tensor:
    named = sizes_of(dims or (dim,)) if dims or dim is not None else None
    layout = strides.squeezed(input._layout, named)
    return view_of(input, layout, input._offset, view, layout.shape)


def _narrowed(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    offset = input._offset + start * input._layout.strides[dim]
    return view_of(input, strides.resized(input._layout, dim, length), offset, narrow, dim, start, length)


def _dim_to_cut(input: Tensor, dim: int, name: str) -> int:
    if not input._layout.shape:
        raise RuntimeError(f"{name} expects at least a 1-dimensional tensor")
    return wrap_dim(dim, len(input._layout.shape))


@op("narrow")
def narrow(input: Tensor, dim: int, start: Any, length: int) -> Tensor:
    if isinstance(start, Tensor) and (start.ndim or start.dtype._kind != "i"):
        raise RuntimeError("start must be an 0-dim integral Tensor.")
    dim, start = _dim_to_cut(input, dim, "narrow"), operator.index(start)
    size = input._layout.shape[dim]
    if not -size <= start <= size:
        raise IndexError(f"start out of range (expected to be in range of [{-size}, {size}], but got {start})")
    start += size if start < 0 else 0
    if length < 0 or start + length > size:
        raise RuntimeError(
            f"start ({start}) + length ({length}) exceeds dimension size ({size}), or length is negative."
        )
    return _narrowed(input, dim, start, operator.index(length))


def select_layout(layout: Layout, dim: int, index: int) -> tuple[Layout, int]:
    size = layout.shape[dim]
    if not -size <= index < size:
        raise IndexError(f"index {index} is out of bounds for dimension {dim} with size {size}")
    return strides.dropped(layout, dim), index % size * layout.strides[dim]


@op("select")
def select(input: Tensor, dim: int, index: Any) -> Tensor:
    layout, skipped = select_layout(input._layout, input._existing_dim(dim), operator.index(index))
    return view_of(input, layout, input._offset + skipped, select, dim, index)


@op("unbind")
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    dim = input._existing_dim(dim)
    layout, stride = strides.dropped(input._layout, dim), input._layout.strides[dim]
    indices = range(input._layout.shape[dim])
    return tuple(view_of(input, layout, input._offset + index * stride, select, dim, index) for index in indices)


@op("split_with_sizes", "unsafe_split_with_sizes")
def split_with_sizes(input: Tensor, split_sizes: Any, dim: int = 0) -> tuple[Tensor, ...]:
    dim, lengths = _dim_to_cut(input, dim, "split"), tuple(map(operator.index, split_sizes))
    if sum(lengths) != input._layout.shape[dim] or min(lengths, default=0) < 0:
        raise RuntimeError(
            f"split_with_sizes expects split_sizes to be non-negative and sum exactly to {input.shape[dim]} "
            f"(input tensor's size at dimension {dim}), but got split_sizes={list(lengths)}"
        )
    pieces, start = [], 0
    for length in lengths:
        pieces.append(_narrowed(input, dim, start, length))
        start += length
    return tuple(pieces)


@op("split", "unsafe_split")
def split(
    tensor: Tensor, split_size_or_sections: Any = None, dim: int = 0, *, split_size: Any = None
) -> tuple[Tensor, ...]:
    length = split_size_or_sections if split_size is None else split_size
    if isinstance(length, tuple | list):
        return split_with_sizes(tensor, length, dim)
    size, length = tensor._layout.shape[_dim_to_cut(tensor, dim, "split")], operator.index(length)
    if length < 0 or (size and not length):
        raise RuntimeError(f"split_size must be positive, or 0 for a dimension of size 0, but got {length}")
    return split_with_sizes(tensor, [min(length, size - start) for start in range(0, size, length or 1)] or [0], dim)


@op("chunk", "unsafe_chunk")
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    size = input._layout.shape[_dim_to_cut(input, dim, "chunk")]
    if chunks <= 0:
        raise RuntimeError(f"chunk expects `chunks` to be greater than 0, got: {chunks}")
    return split(input, -(-size // chunks) if size else [0] * chunks, dim)


@op("Tensor.unfold")
def unfold(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    layout, dim = input._layout, wrap_dim(dimension, input.ndim)
    length, stride = (layout.shape[dim], layout.strides[dim]) if layout.shape else (1, 1)
    if not 0 <= size <= length or step <= 0:
        raise RuntimeError(
            f"maximum size for tensor at dimension {dim} is {length} but size is {size} and step is {step}"
        )
    windows = strides.resized(layout, dim, (length - size) // step + 1, step) if layout.shape else layout
    layout = strides.replaced(windows, input.ndim, 0, (size, stride))
    return view_of(input, layout, input._offset, unfold, dim, size, step)


@op("as_strided")
def as_strided(input: Tensor, size: Any, stride: Any, storage_offset: int | None = None) -> Tensor:
    size, stride, offset = (
        sizes_of([size]),
        sizes_of([stride]),
        input._offset if storage_offset is None else storage_offset,
    )
    if len(size) != len(stride) or min((*size, *stride, offset)) < 0:
        raise RuntimeError(
            f"as_strided: sizes {list(size)}, strides {list(stride)} and offset {offset} must agree and not be negative"
        )
    layout = strides.like(input._layout, size, stride)
    if layout.numel and (needed := layout.nbytes + offset * layout.dtype.itemsize) > input._storage.nbytes:
        raise RuntimeError(
            f"setStorage: sizes {list(size)}, strides {list(stride)} and storage offset {offset}, requiring a "
            "storage size of "
            f"{needed}, are out of bounds for storage of size {input._storage.nbytes}"
        )
    return view_of(input, layout, offset)


@op("detach")
def detach(input: Tensor) -> Tensor:
    detached = wrap(input._storage, input._layout, input._offset)
    detached._counts_writes = input._counts_writes
    return detached
