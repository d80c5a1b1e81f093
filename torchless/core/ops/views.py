"""The basic views. None of them moves a value."""

from __future__ import annotations

import functools
import operator
from typing import Any

from torchless.core.autograd import versions, view_gradients
from torchless.core.dispatch.batching import Batch, along_dim, shifted
from torchless.core.dispatch.primitive import Function, dispatch, inline_primitive, primitive
from torchless.core.dispatch.state import active, intercepts
from torchless.core.forms.registry import OPS, op
from torchless.core.primitives.pointwise import copied
from torchless.core.primitives.viewing import (
    parts_primitive,
    reshaped_gradient,
    share_counter,
    strided_primitive,
    subset_primitive,
    view_of,
    view_primitive,
    views_of,
)
from torchless.core.tensor import Tensor, dtypes, strides, wrap
from torchless.core.tensor.layout import Layout, Shape, expanded, packed, sizes_of, strided, wrap_dim, wrap_dims

END = (1 << 63) - 1
"""How ATen spells a slice without an end."""
_DTYPES = dtypes.dtype | type  # made once, for `view`


def of_wholes(call: Function, batch: Batch, input: Tensor, *args: Any) -> Tensor:
    """The batching rule of a view that changes the last dimensions, or none."""
    return call(batch.whole(input), *args)


def _reshaped_back(gradient: Tensor, parent: Layout, *args: Any) -> Tensor:
    return reshape(gradient, parent.shape) if active else reshaped_gradient(gradient, parent.shape)


def _view_each(call: Function, batch: Batch, input: Tensor, shape: Any) -> Tensor:
    return call(batch.whole(input), (batch.size, *strides.inferred(tuple(shape), input.numel())))


@op("Tensor.view")
@view_primitive("view.default", adjoint=_reshaped_back, batching=_view_each)
def view(input: Tensor, *sizes: Any, size: Any = None, dtype: Any = None) -> Tensor:
    if dtype is not None or (len(sizes) == 1 and isinstance(sizes[0], _DTYPES)):
        return _reinterpreted(input, dtypes.parse(dtype or sizes[0]))
    shape = sizes_of(sizes if size is None else size)
    if (layout := strides.reshaped(input._layout, shape)) is None:
        raise RuntimeError(
            "view size is not compatible with input tensor's size and stride (at least one dimension spans across two "
            "contiguous subspaces). Use .reshape(...) instead."
        )
    return view_of(input, layout, input._offset, view, shape)


@view_primitive("_unsafe_view", node="UnsafeView", adjoint=_reshaped_back, batching=_view_each)
def unsafe_view(input: Tensor, size: Any) -> Tensor:
    """A view of a temporary. It has no base, so autograd need not follow writes back to the temporary."""
    layout = strides.reshaped(input._layout, shape := tuple(size))
    result = view(input, shape) if layout is None else view_of(input, layout, input._offset, unsafe_view, shape)
    result._base = None
    return result


@view_primitive("alias", adjoint=lambda gradient, parent: gradient, batching=of_wholes)
def alias(input: Tensor) -> Tensor:
    return view_of(input, input._layout, input._offset, alias)


@primitive("view.dtype", aliases=True, batching=of_wholes)
def _reinterpreted(input: Tensor, dtype: dtypes.dtype) -> Tensor:
    layout, old, new = input._layout, input.dtype.itemsize, dtype.itemsize
    if layout.math_bits:
        raise RuntimeError(
            "A conjugate or negative view cannot be viewed as a dtype, since its memory does not hold its values. "
            "Call resolve_conj() or resolve_neg() first."
        )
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
    shape, source = sizes_of(sizes if shape is None else shape), input._layout
    if (layout := strides.reshaped(source, shape)) is None:
        return copied_as(input, source.shape, strides.inferred(shape, source.numel))
    return view_of(input, layout, input._offset, view, shape)


def copied_as(input: Tensor, broadcast: Shape, shape: Shape) -> Tensor:
    """`input` broadcast, as a new tensor of `shape`."""
    return unsafe_view(copied(input, packed(broadcast, input._layout.dtype, input._layout.device)), shape)


@op("flatten")
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    shape = input._layout.size
    start, end = wrap_dim(start_dim, len(shape)), wrap_dim(end_dim, len(shape))
    if start > end:
        raise RuntimeError("flatten() has invalid args: start_dim cannot come after end_dim")
    if start == end and shape:
        return input
    return reshape(input, *shape[:start], shape[start : end + 1].numel(), *shape[end + 1 :])


@op("unflatten")
def unflatten(input: Tensor, dim: int, sizes: Any) -> Tensor:
    if not sizes or not input.ndim:
        raise RuntimeError("unflatten: sizes must be non-empty, and the tensor must have a dimension")
    shape, dim = input._layout.shape, wrap_dim(dim, input.ndim)
    return view(input, *shape[:dim], *strides.inferred(sizes_of(sizes), shape[dim]), *shape[dim + 1 :])


def _permuted_back(gradient: Tensor, parent: Layout, dims: Shape) -> Tensor:
    return permute(gradient, [wrap_dims(dims, len(dims)).index(dim) for dim in range(len(dims))])


def _permute_each(call: Function, batch: Batch, input: Tensor, dims: Shape) -> Tensor:
    return call(batch.whole(input), (0, *[shifted(dim, input) for dim in dims]))


@op("permute")
@view_primitive("permute", adjoint=_permuted_back, batching=_permute_each)
def permute(input: Tensor, *order: Any, dims: Any = None) -> Tensor:
    dims = sizes_of(order if dims is None else dims)
    return view_of(input, strides.permuted(input._layout, dims), input._offset, permute, dims)


def _transpose_each(call: Function, batch: Batch, input: Tensor, first: int = 0, second: int = -1) -> Tensor:
    return transpose(batch.whole(input), *[shifted(dim, input) if input.ndim else 0 for dim in (first, second)])


@op("transpose", "swapdims")
@view_primitive(
    "transpose.int", adjoint=lambda gradient, _, *dims: transpose(gradient, *dims), batching=_transpose_each
)
def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    return view_of(input, strides.transposed(input._layout, dim0, dim1), input._offset, transpose, dim0, dim1)


@op("t")
@view_primitive("t", adjoint=lambda gradient, _: t(gradient), batching=_transpose_each)
def t(input: Tensor) -> Tensor:
    if len(input._layout.shape) > 2:
        raise RuntimeError(f"t() expects a tensor with <= 2 dimensions, but self is {input.ndim}D")
    return view_of(input, strides.transposed(input._layout, 0, -1), input._offset, t)


@op("movedim", "moveaxis")
def movedim(input: Tensor, source: Any, destination: Any) -> Tensor:
    moved, places = wrap_dims(source, input.ndim), wrap_dims(destination, input.ndim)
    if len(moved) != len(places):
        raise RuntimeError(
            "movedim: Invalid source or destination dims: source and destination should have as many dims"
        )
    placed, rest = dict(zip(places, moved, strict=True)), (dim for dim in range(input.ndim) if dim not in moved)
    return permute(input, [placed[dim] if dim in placed else next(rest) for dim in range(input.ndim)])


def _expand_each(call: Function, batch: Batch, input: Tensor, shape: Shape) -> Tensor:
    return call(batch.aligned(input, len(shape)), (batch.size, *shape))


# Backward sums any gradient that is still broadcast.
@op("Tensor.expand", "broadcast_to")
@view_primitive("expand", adjoint=lambda gradient, *_: gradient, batching=_expand_each)
def expand(input: Tensor, *sizes: Any, size: Any = None, implicit: bool = False) -> Tensor:
    shape = sizes_of(sizes if size is None else size)
    return view_of(input, expanded(input._layout, shape), input._offset, expand, shape)


@op("unsqueeze")
@view_primitive(
    "unsqueeze",
    adjoint=lambda gradient, parent, dim: (
        squeeze(gradient, dim) if active else reshaped_gradient(gradient, parent.shape)
    ),
    batching=lambda call, batch, input, dim: call(batch.whole(input), shifted(dim, input, added=1)),
)
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    return view_of(input, strides.unsqueezed(input._layout, dim), input._offset, unsqueeze, dim)


def _squeezed_dims(shape: Shape, dims: Any = None) -> list[int]:
    named = range(len(shape)) if dims is None else wrap_dims(dims, len(shape))
    return [dim for dim, size in enumerate(shape) if size == 1 and dim in named]


def _unsqueezed_back(gradient: Tensor, parent: Layout, dims: Any = None) -> Tensor:
    if not active:
        return reshaped_gradient(gradient, parent.shape)
    return functools.reduce(unsqueeze, _squeezed_dims(parent.shape, dims), gradient)


def _squeeze_each(call: Function, batch: Batch, input: Tensor, dims: Any = None) -> Tensor:
    return call(batch.whole(input), [dim + 1 for dim in _squeezed_dims(input.shape, dims)])


@op("squeeze")
@view_primitive("squeeze", adjoint=_unsqueezed_back, batching=_squeeze_each)
def squeeze(input: Tensor, *dims: Any, dim: Any = None) -> Tensor:
    if not dims and dim is None:
        return view_of(input, strides.squeezed(input._layout, None), input._offset, squeeze)
    named = sizes_of(dims or (dim,))
    layout = strides.squeezed(input._layout, named)
    return view_of(input, layout, input._offset, squeeze, named[0] if len(named) == 1 else named)


@subset_primitive("slice.Tensor", batching=along_dim)
def sliced(input: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Tensor:
    if step <= 0:
        raise RuntimeError("slice step must be positive")
    source, dim = input._layout, input._existing_dim(dim)
    start, end = 0 if start is None else operator.index(start), END if end is None else operator.index(end)
    kept = range(source.shape[dim])[start:end:step]
    layout, offset = strides.resized(source, dim, len(kept), step), input._offset + kept.start * source.strides[dim]
    return view_of(input, layout, offset, sliced, dim, start, end, step)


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
    return sliced(input, dim, start, start + operator.index(length))


def select_layout(layout: Layout, dim: int, index: int) -> tuple[Layout, int]:
    size = layout.shape[dim]
    if not -size <= index < size:
        raise IndexError(f"index {index} is out of bounds for dimension {dim} with size {size}")
    return strides.dropped(layout, dim), index % size * layout.strides[dim]


@op("select")
@subset_primitive("select.int", batching=along_dim)
def select(input: Tensor, dim: int, index: Any) -> Tensor:
    layout, skipped = select_layout(input._layout, input._existing_dim(dim), index := operator.index(index))
    return view_of(input, layout, input._offset + skipped, select, dim, index)


def _zeros(shape: Shape, like: Layout) -> Tensor:
    return OPS["torch.zeros"](shape, dtype=like.dtype, device=like.device)


def _stacked(gradients: list[Tensor | None], parts: list[Layout], dim: int) -> Tensor:
    filled = [expand(_zeros((), part), part.shape) if grad is None else grad for grad, part in zip(gradients, parts)]
    return OPS["torch.stack"](filled, dim)


@op("unbind")
@parts_primitive("unbind.int", _stacked, batching=along_dim)
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    dim = input._existing_dim(dim)
    layout, stride = strides.dropped(input._layout, dim), input._layout.strides[dim]
    windows = [(layout, input._offset + index * stride) for index in range(input._layout.shape[dim])]
    return views_of(input, windows, unbind, dim)


def _concatenated(gradients: list[Tensor | None], parts: list[Layout], lengths: Any, dim: int) -> Tensor:
    filled = [_zeros(part.shape, part) if grad is None else grad for grad, part in zip(gradients, parts)]
    return OPS["torch.cat"](filled, dim)


def _split_each(call: Function, batch: Batch, input: Tensor, lengths: Any, dim: int) -> tuple[Tensor, ...]:
    return call(batch.whole(input), lengths, dim + 1)


def _consecutive(input: Tensor, dim: int, lengths: Any) -> list[tuple[Layout, int]]:
    layout, offset, windows = input._layout, input._offset, []
    for length in lengths:
        windows.append((strides.resized(layout, dim, length), offset))
        offset += length * layout.strides[dim]
    return windows


@op("split_with_sizes", "unsafe_split_with_sizes")
@parts_primitive("split_with_sizes", _concatenated, batching=_split_each)
def split_with_sizes(input: Tensor, split_sizes: Any, dim: int = 0) -> tuple[Tensor, ...]:
    dim, lengths = _dim_to_cut(input, dim, "split"), tuple(map(operator.index, split_sizes))
    if sum(lengths) != input._layout.shape[dim] or min(lengths, default=0) < 0:
        raise RuntimeError(
            f"split_with_sizes expects split_sizes to be non-negative and sum exactly to {input.shape[dim]} "
            f"(input tensor's size at dimension {dim}), but got split_sizes={list(lengths)}"
        )
    return views_of(input, _consecutive(input, dim, lengths), split_with_sizes, lengths, dim)


@op("split", "unsafe_split")
@parts_primitive("split.Tensor", _concatenated, batching=_split_each)
def split(
    tensor: Tensor, split_size_or_sections: Any = None, dim: int = 0, *, split_size: Any = None
) -> tuple[Tensor, ...]:
    length = split_size_or_sections if split_size is None else split_size
    if isinstance(length, tuple | list):
        return split_with_sizes(tensor, length, dim)
    dim, length = _dim_to_cut(tensor, dim, "split"), operator.index(length)
    size = tensor._layout.shape[dim]
    if length < 0 or (size and not length):
        raise RuntimeError(f"split_size must be positive, or 0 for a dimension of size 0, but got {length}")
    lengths = [min(length, size - start) for start in range(0, size, length or 1)] or [0]
    return views_of(tensor, _consecutive(tensor, dim, lengths), split, length, dim)


@op("chunk", "unsafe_chunk")
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    size = input._layout.shape[_dim_to_cut(input, dim, "chunk")]
    if chunks <= 0:
        raise RuntimeError(f"chunk expects `chunks` to be greater than 0, got: {chunks}")
    return split(input, -(-size // chunks) if size else [0] * chunks, dim)


@primitive("unfold_backward", composed=True)
def _unfold_backward(gradient: Tensor, shape: Any, dim: int, size: int, step: int) -> Tensor:
    whole = packed(tuple(shape), gradient.dtype, gradient.device)
    return view_gradients.to_parent(gradient, (_windows(whole, dim, size, step), 0), (whole, 0))


def _unfold_each(call: Function, batch: Batch, input: Tensor, dim: int, size: int, step: int) -> Tensor:
    if input.ndim:
        return call(batch.whole(input), dim + 1, size, step)
    return sliced(unsqueeze(batch.whole(input), 1), 1, 0, size)


@op("Tensor.unfold")
@view_primitive(
    "unfold",
    adjoint=lambda gradient, parent, *args: _unfold_backward(gradient, parent.shape, *args),
    batching=_unfold_each,
)
def unfold(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    dim = wrap_dim(dimension, input.ndim)
    return view_of(input, _windows(input._layout, dim, size, step), input._offset, unfold, dim, size, step)


def _windows(layout: Layout, dim: int, size: int, step: int) -> Layout:
    dim = wrap_dim(dim, len(layout.shape))
    length, stride = (layout.shape[dim], layout.strides[dim]) if layout.shape else (1, 1)
    if not 0 <= size <= length or step <= 0:
        raise RuntimeError(
            f"maximum size for tensor at dimension {dim} is {length} but size is {size} and step is {step}"
        )
    windows = strides.resized(layout, dim, (length - size) // step + 1, step) if layout.shape else layout
    return strides.replaced(windows, len(layout.shape), 0, (size, stride))


def _restride_each(call: Function, batch: Batch, input: Tensor, size: Shape, stride: Shape, offset: int) -> Tensor:
    whole = batch.whole(input)
    return call(whole, (batch.size, *size), (whole.stride(0), *stride), offset)


@op("as_strided")
@strided_primitive(
    "as_strided",
    view_gradients.to_parent,
    forward=lambda call, tangent_of, result, input, *_: view_gradients.same_view(tangent_of(input), result, input),
    batching=_restride_each,
)
def as_strided(input: Tensor, size: Any, stride: Any, storage_offset: int | None = None) -> Tensor:
    size, stride = sizes_of([size]), sizes_of([stride])
    offset = input._offset if storage_offset is None else storage_offset
    if len(size) != len(stride) or min((*size, *stride, offset)) < 0:
        raise RuntimeError(
            f"as_strided: sizes {list(size)}, strides {list(stride)} and offset {offset} must agree and not be negative"
        )
    layout = input._layout.restrided(size, stride)
    if layout.numel and (needed := layout.nbytes + offset * layout.dtype.itemsize) > input._storage.nbytes:
        raise RuntimeError(
            f"setStorage: sizes {list(size)}, strides {list(stride)} and storage offset {offset}, requiring a "
            f"storage size of {needed}, are out of bounds for storage of size {input._storage.nbytes}"
        )
    return view_of(input, layout, offset, as_strided, size, stride, offset)


@op("detach")
@inline_primitive("detach", aliases=True, batching=of_wholes)
def detach(input: Tensor) -> Tensor:
    if active and intercepts(input):
        share_counter(detached := dispatch(detach.primitive, (input,), {}), input)
    else:
        detached = wrap(input._storage, input._layout, input._offset)
        detached._counts_writes = input._counts_writes
    if detached._storage.inference:
        versions.count_outside_inference(detached)
    return detached
