"""`tensor[...]`, for reading and writing, and `index_put`."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from types import EllipsisType, NoneType
from typing import Any

import numpy as np

from torchless.core.dispatch.batching import is_sample, with_room_for
from torchless.core.dispatch.operators import implements
from torchless.core.dispatch.state import active, intercepts
from torchless.core.dispatch.traits import autocast
from torchless.core.forms.registry import op
from torchless.core.lazy.generating import filled
from torchless.core.lazy.observing import observers, warn
from torchless.core.ops import interop
from torchless.core.ops.views import alias, select, select_layout, sliced, unsqueeze
from torchless.core.primitives import masks, selection, writing
from torchless.core.primitives.selection import Selection
from torchless.core.primitives.transfer import from_array
from torchless.core.primitives.viewing import view_of
from torchless.core.tensor import Tensor, devices, dtypes, strides, tracking, viewed, wrap
from torchless.core.tensor.layout import Layout, Shape, broadcast_shapes, packed
from torchless.core.tensor.shape_caches import shape_cache
from torchless.core.tensor.storage import Storage
from torchless.core.tensor.thread_state import mode

Indices = dict[int, Tensor]
"""Index tensors by the first dimension that each one covers."""

_MASKS = (dtypes.bool, dtypes.uint8)
_WHOLE, _ONE_INDEX = slice(None), packed((), dtypes.int64, devices.CPU)
_LONGEST_LIST_AS_TUPLE = 31
_BOUNDS, _SMALL = {int, NoneType, EllipsisType}, (None, *range(-2, 6))
_USUAL = {..., *_SMALL, *itertools.product(_SMALL, _SMALL)}
_NOT_NUMBERS = Tensor | Sequence | slice | np.ndarray | EllipsisType | None


def _items(index: Any) -> Sequence[Any]:
    if isinstance(index, tuple):
        return index
    is_short_list = isinstance(index, list) and len(index) <= _LONGEST_LIST_AS_TUPLE
    if is_short_list and any(isinstance(item, _NOT_NUMBERS) for item in index):
        warn("Using a non-tuple sequence for multidimensional indexing is deprecated", stacklevel=5)
        return index
    return (index,)


def _parsed(item: Any) -> Any:
    """An item that is not an `int`, a slice, None or an ellipsis, as an `int`, a `bool` or a tensor with dimensions."""
    if not isinstance(item, Tensor):
        if isinstance(item, bool | np.bool_):
            return bool(item)
        if isinstance(item, np.ndarray | Sequence) and not isinstance(item, str):
            values = np.asarray(item if isinstance(item, np.ndarray) else _plain(item))
            item = from_array(values if values.dtype in (np.bool_, np.uint8) else values.astype(np.int64))
        elif hasattr(item, "__index__"):
            return operator.index(item)
        else:
            raise IndexError(
                "only integers, slices (`:`), ellipsis (`...`), None and long or byte Variables are valid indices "
                f"(got {type(item).__name__})"
            )
    layout = item._layout
    if layout.shape or layout.dtype._kind not in "bi":
        return item
    if layout.dtype in _MASKS:
        return bool(item.item())
    return item if layout.backend is None or is_sample(item) else interop.item(item)


def _plain(item: Any) -> Any:
    if isinstance(item, Tensor):
        return item.tolist()
    return [_plain(inner) for inner in item] if isinstance(item, Sequence) and not isinstance(item, str) else item


def _dims_covered(item: Any) -> int:
    if type(item) is slice or type(item) is int:
        return 1
    if isinstance(item, Tensor):
        return item._layout.rank if item._layout.dtype in _MASKS else 1
    if item is None or item is ... or isinstance(item, bool | np.bool_):
        return 0
    if isinstance(item, np.ndarray | Sequence):
        item = _parsed(item)
    return item.ndim if isinstance(item, Tensor) and item.dtype in _MASKS else int(type(item) is not bool)


def _too_many(input: Tensor) -> IndexError:
    return IndexError(f"too many indices for tensor of dimension {input.ndim}")


def _apply_basic(input: Tensor, index: Any) -> tuple[Tensor, Indices]:
    """The view that integers, slices, None and an ellipsis give, and the index tensors that are left to apply to it."""
    items = index if type(index) is tuple else _items(index)
    layout, offset, dim = input._layout, input._offset, 0
    indices: Indices = {}
    # Unless autograd or a mode must see each step, they are merged into one view.
    is_seen = (input._storage.tracked and tracking(input)) or (active and intercepts(input))
    steps: list[Any] | None = [] if is_seen else None
    for position, item in enumerate(items):
        if type(item) is slice:
            if dim >= layout.rank:
                raise _too_many(input)
            if item.stop is not None or item.start is not None or item.step is not None or len(items) == 1:
                start, stop, step = item.indices(layout.shape[dim])
                if step < 0:
                    raise ValueError("step must be greater than zero")
                if steps is not None and (stop - start < layout.shape[dim] or step > 1 or len(items) == 1):
                    steps.append((sliced, dim, item.start, item.stop, step))
                offset += start * layout.strides[dim]
                layout = strides.resized(layout, dim, (stop - start - 1) // step + 1 if stop > start else 0, step)
            dim += 1
        elif type(item) is Tensor and item._layout.dtype is dtypes.int64 and item._layout.shape:
            indices[dim], dim = item, dim + 1
            if dim > len(layout.shape):
                raise _too_many(input)
        elif item is None:
            if steps is not None:
                steps.append((unsqueeze, dim))
            layout, dim = strides.unsqueezed(layout, dim), dim + 1
        elif item is ...:
            dim = max(dim, len(layout.shape) - sum(map(_dims_covered, items[position + 1 :])))
        elif type(item) is int or type(item := _parsed(item)) is int:
            if dim >= len(layout.shape):
                raise _too_many(input)
            layout, skipped = select_layout(layout, dim, item)
            offset += skipped
            if steps is not None:
                steps.append((select, dim, item))
        else:
            if type(item) is bool:
                if steps is not None:
                    steps.append((unsqueeze, dim))
                layout, item = strides.unsqueezed(layout, dim), from_array(np.zeros(int(item), np.int64))
            indices[dim], dim = item, dim + _dims_covered(item)
            if dim > len(layout.shape):
                raise _too_many(input)
    if indices and layout is input._layout and offset == input._offset:
        return input, indices
    if not steps:
        return view_of(input, layout, offset, alias), indices
    for view, *arguments in steps:
        input = view(input, *arguments)
    return input, indices


def _check_mask(input: Tensor, dim: int, mask: Tensor) -> None:
    if mask.dtype is dtypes.uint8:
        warn("indexing with dtype torch.uint8 is now deprecated, please use torch.bool instead", stacklevel=6)
    if mask._layout.shape != input._layout.shape[dim : dim + mask.ndim]:
        raise IndexError(
            f"The shape of the mask {list(mask.shape)} does not match the shape of the indexed tensor "
            f"{list(input.shape)} at index {dim}"
        )


def _beside(input: Tensor, index: Tensor) -> Tensor:
    device = input._layout.device
    if index._layout.device is device:
        return index
    if index._layout.device is not devices.CPU:
        raise RuntimeError(f"indices should be either on cpu or on the same device as the indexed tensor ({device})")
    return index.to(device)


def _resolve(input: Tensor, indices: Indices) -> tuple[Selection, list[Tensor]]:
    dims: list[int] = []
    tensors: list[Tensor] = []
    shapes, device = [], input._layout.device
    for dim, index in indices.items():
        if (layout := index._layout).dtype in (dtypes.int64, dtypes.int32):
            dims.append(dim)
            tensors.append(index if layout.device is device else _beside(input, index))
            shapes.append(layout.shape)
        elif layout.dtype in _MASKS:
            _check_mask(input, dim, index)
            dims += range(dim, dim + layout.rank)
            places = _beside(input, masks.true_coordinates(index))
            tensors += (
                places.unbind(1)
                if active or layout.rank != 1
                else (viewed(places, strides.dropped(places._layout, 1)),)
            )
            shapes += [places._layout.shape[:1]] * layout.rank
        else:
            raise IndexError("an index tensor must have the dtype int64, int32, uint8 or bool")
    return _selection(input._layout, tuple(dims), *shapes), tensors


@shape_cache
def _selection(layout: Layout, dims: Shape, *index_shapes: Shape) -> Selection:
    """The indices' dimensions replace those that they index if these are neighbours, and otherwise come first."""
    try:
        common = broadcast_shapes(*index_shapes)
    except RuntimeError:
        listed = ", ".join(str(list(shape)) for shape in index_shapes)
        raise IndexError(
            f"shape mismatch: indexing tensors could not be broadcast together with shapes {listed}"
        ) from None
    kept = [dim for dim in range(len(layout.shape)) if dim not in dims]
    cut = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    sizes = [layout.shape[dim] for dim in kept]
    follows = (*kept[:cut], *[None] * len(common), *kept[cut:])
    return Selection((*sizes[:cut], *common, *sizes[cut:]), follows, dims, len(kept) - cut, wraps=True, reader="index")


@op("Tensor.__getitem__")
def getitem(input: Tensor, index: Any) -> Tensor:
    if type(index) is int and (shape := (layout := input._layout).shape) and 0 <= index < shape[0]:
        return view_of(input, strides.dropped(layout, 0), input._offset + index * layout.strides[0], select, 0, index)
    if type(index) is int and shape:
        return select(input, 0, index)
    if (
        type(index) is Tensor
        and index._layout.dtype is dtypes.int64
        and index._layout.shape
        and (layout := input._layout).shape
    ):
        chosen = _selection(layout, (0,), index._layout.shape)
        return selection.read(input, chosen, _beside(input, index), keeps_order=True)
    if type(index) is tuple and not (active or input._storage.tracked):
        if (view := _at_integers(input, index)) is not None:
            return view
        if (key := _as_key(index)) is not None:
            layout, skipped = _basic_window(input._layout, key)
            return view_of(input, layout, input._offset + skipped, alias)
    view, indices = _apply_basic(input, index)
    if not indices:
        return view
    is_plain = len(indices) == 1 and 0 in indices and not (observers or mode.saved_hooks)
    if (
        is_plain
        and not (active and intercepts(view, indices[0]))
        and (result := masks.where_true(view, indices[0])) is not None
    ):
        return result
    chosen, tensors = _resolve(view, indices)
    return selection.read(view, chosen, *tensors, keeps_order=True)


def _at_integers(input: Tensor, index: tuple[Any, ...]) -> Tensor | None:
    """For a loop over elements, whose indices are numbers or tensors that hold one. Nothing may record the view."""
    layout, offset, dim = input._layout, input._offset, 0
    if len(index) > layout.rank:
        return None
    for item in index:
        if type(item) is not int:
            if type(item) is not Tensor or item._layout is not _ONE_INDEX:
                return None
            item = interop.item(item)
        if not 0 <= item < layout.shape[dim]:
            return None
        offset, dim = offset + item * layout.strides[dim], dim + 1
    return view_of(input, _without_leading(layout, dim), offset, alias)


@shape_cache
def _without_leading(layout: Layout, count: int) -> Layout:
    return layout.restrided(layout.shape[count:], layout.strides[count:])


def _as_key(index: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """For a basic index of small numbers, such as `[:, None, :2]`, which programs use many times over."""
    key: tuple[Any, ...] = ()
    for item in index:
        if type(item) is slice:
            if type(item.start) not in _BOUNDS or type(item.stop) not in _BOUNDS or item.step is not None:
                return None
            item = item.start, item.stop
            if item not in _USUAL:
                return None
        elif type(item) not in _BOUNDS or item not in _USUAL:
            return None
        key += (item,)
    return key


@shape_cache
def _basic_window(layout: Layout, key: tuple[Any, ...]) -> tuple[Layout, int]:
    index = tuple(slice(*item) if type(item) is tuple else item for item in key)
    view = _apply_basic(wrap(Storage(None, 0), layout), index)[0]
    return view._layout, view._offset


def _without_leading_ones(value: Tensor, rank: int) -> Tensor:
    shape = value._layout.shape
    while len(shape) > rank and shape[0] == 1:
        shape = shape[1:]
    return value if len(shape) == value.ndim else value.view(shape)


def _is_like(value: Tensor, target: Tensor) -> bool:
    given, wanted = value._layout, target._layout
    return given.shape == wanted.shape and given.device is wanted.device and value._storage is not target._storage


def _is_itself(value: Tensor, target: Tensor) -> bool:
    """As at the end of `x[i] += y`, when nothing is left to do."""
    is_same = value._layout is target._layout and value._offset == target._offset
    return (
        is_same
        and not active
        and writing.is_plain_target(target)
        and (target._layout.dense or not target._layout.repeats())
    )


@op("Tensor.__setitem__")
def setitem(input: Tensor, index: Any, value: Any) -> None:
    if not isinstance(value, Tensor) and dtypes.of_number(type(value)) is None:
        raise TypeError(f"can't assign a {type(value).__name__} to a {input.dtype} tensor")
    layout = input._layout
    if layout.dtype.itemsize == 2 and layout.dtype.is_floating_point and not isinstance(value, Tensor):
        value = filled(value, packed((), layout.dtype, layout.device))  # PyTorch lets it overflow to infinity
    view = _at_integers(input, index) if type(index) is tuple and not (active or input._storage.tracked) else None
    if view is None and type(index) is int:
        view = getitem(input, index)
    view, indices = _apply_basic(input, index) if view is None else (view, {})
    if indices:
        _put(view, indices, value, accumulate=False)
    elif isinstance(value, Tensor) and value._storage is view._storage and _is_itself(value, view):
        view._storage.version += view._counts_writes
    elif isinstance(value, Tensor) and not active and _is_like(value, view):
        writing.write(view, value)
    elif not isinstance(value, Tensor) or not value._layout.shape:
        view.fill_(value)
    elif value._storage is view._storage:  # which overlaps are refused depends on the broadcast layout
        view.copy_(_without_leading_ones(value, view.ndim).expand(view.shape))
    else:
        view.copy_(_without_leading_ones(value, view.ndim))


@op("Tensor.__delitem__")
def delitem(input: Tensor, index: Any) -> None:
    raise TypeError("Tensor does not support deleting items")


def _put(input: Tensor, indices: Indices, value: Any, accumulate: bool) -> Tensor:
    is_number = not isinstance(value, Tensor) or not value.ndim or (value.numel() == 1 and value.is_cpu)
    if is_number and not accumulate and len(indices) == 1:
        ((dim, mask),) = indices.items()
        if mask.dtype in _MASKS and not input._layout.repeats():  # no need to know how many are true
            _check_mask(input, dim, mask)
            mask, missing = _beside(input, mask).bool(), input._layout.rank - dim - mask._layout.rank
            mask = mask.view(*mask.shape, *[1] * missing) if missing or active else mask
            is_as_stored = not active and dtypes.of_number(type(value)) is input._layout.dtype
            return input.masked_fill_(mask, value if is_as_stored else selection.number_like(value, input))
    is_plain = not (is_number or accumulate or active) and len(indices) == 1 and 0 in indices
    if is_plain and masks.put_where_true(input, indices[0], value):
        return input
    if isinstance(value, Tensor) and value.dtype is not input.dtype:
        raise RuntimeError(
            "Index put requires the source and destination dtypes match, got "
            f"{input.dtype._label} for the destination and {value.dtype._label} for the source."
        )
    if input._layout.backend is None and any(index.dtype in _MASKS for index in indices.values()):
        return input  # there is no count of true values to check against
    chosen, tensors = _resolve(input, indices)
    value = selection.number_like(value, input) if is_number else _without_leading_ones(value, len(chosen.shape))
    sizes = zip(reversed(value.shape), reversed(chosen.shape), strict=False)
    if value.ndim > len(chosen.shape) or any(length not in (1, size) for length, size in sizes):
        raise RuntimeError(
            f"shape mismatch: value tensor of shape {list(value.shape)} cannot be broadcast to indexing result of "
            f"shape {list(chosen.shape)}"
        )
    writing.require_apart(input, value, *tensors)
    return selection.write(input, chosen, tensors, value, "sum" if accumulate else "assign")


def _by_dim(input: Tensor, indices: Sequence[Tensor | None]) -> Indices:
    placed, dim = {}, 0
    for index in indices:
        if index is not None:
            placed[dim] = index
        dim += _dims_covered(_WHOLE if index is None else index)
    if dim > input.ndim or not placed:
        raise _too_many(input) if placed else RuntimeError("at least one index must be a tensor")
    return placed


@implements("index.Tensor")
def _index(input: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    chosen, tensors = _resolve(input, _by_dim(input, indices))
    return selection.read(input, chosen, *tensors, keeps_order=True)


@op("index_put_", "torch.index_put_")
def index_put_(input: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    return _put(input, _by_dim(input, indices), values, accumulate)


@op("index_put")
@autocast(gpu="widest")
def index_put(input: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    return index_put_(with_room_for(input.clone(), indices, values), indices, values, accumulate)
