"""Gathers and scatters along one dimension, at flat positions, and by masks."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torchless.core.autograd import forward, graph
from torchless.core.dispatch.batching import is_sample, with_room_for
from torchless.core.dispatch.primitive import primitive
from torchless.core.dispatch.state import active
from torchless.core.dispatch.traits import traits
from torchless.core.forms.registry import OPS, op
from torchless.core.lazy.blocking import distinct_values
from torchless.core.lazy.generating import filled
from torchless.core.primitives import lookups, masks, selection, writing
from torchless.core.primitives.checks import require_same_dtype
from torchless.core.primitives.pointwise import copied
from torchless.core.primitives.selection import Selection, number_like
from torchless.core.tensor import Tensor, devices, dtypes, memory_formats, strides
from torchless.core.tensor.layout import Layout, broadcast_shapes, packed, wrap_dim
from torchless.core.tensor.shape_caches import shape_cache

_INDEX_DTYPES = (dtypes.int64, dtypes.int32)


def _with_copying_form(
    name: str, memory_format: memory_formats.memory_format = memory_formats.contiguous_format, **stated: Any
) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """Serve an op that writes a few elements in place, and derive the form that writes them into a copy."""

    def register(in_place: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def into_copy(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            copy = with_room_for(input.clone(memory_format=memory_format), *args, *kwargs.values())
            return in_place(copy, *args, **kwargs)

        op(name)(traits(**stated)(into_copy))
        return op(f"{name}_")(in_place)

    return register


def _ranked(tensor: Tensor) -> Tensor:
    return tensor if tensor._layout.shape else tensor.unsqueeze(0)


def _write(input: Tensor, chosen: Selection, index: Tensor, source: Tensor, kind: str) -> Tensor:
    writing.require_writable(input)
    writing.require_apart(input, index, source)
    selection.write(_ranked(input), chosen, [index], source, kind)
    return input


def _reduce(input: Tensor, chosen: Selection, index: Tensor, source: Tensor, kind: str, include_self: bool) -> Tensor:
    dtype = input.dtype
    if dtype.is_complex and kind in ("amax", "amin"):
        raise RuntimeError(f"\"{kind}\" not implemented for '{dtype._label}'")
    if include_self and kind != "mean":
        return _write(input, chosen, index, source, kind)
    result = input.clone()  # so that a bad index or an interruption leaves no half-way values
    if not include_self:
        limits = dtype._format.opmath
        neutral = {"prod": 1, "amax": limits.min, "amin": limits.max}.get(kind, 0)
        _write(result, chosen, index, number_like(neutral, input), "assign")
        if kind in ("amax", "amin") and graph.tracking(source):
            # In PyTorch a value that was left out still takes a share of the gradient, if it equals the extreme.
            former, start = input.detach(), result.detach()
            ties = _write(start.clone(), chosen, index, source.detach(), kind) == former
            result = former.clone().where(ties & (start != former), result)
    _write(result, chosen, index, source, "sum" if kind == "mean" else kind)
    if kind == "mean":
        counts = with_room_for(filled(include_self, packed(input._layout.shape, dtypes.int64, input.device)), index)
        _write(counts, chosen, index, number_like(1, counts), "sum")
        result = result.div(counts.clamp(min=1), rounding_mode="floor" if dtype._kind in "bi" else None)
    return writing.write(input, result, temporary=True)


# Whole slices, chosen by a vector of indices.


@shape_cache
def _slices(name: str, input: Layout, dim: int, index: Layout, wraps: bool = False) -> Selection:
    shape, dim = input.shape or (1,), wrap_dim(dim, len(input.shape))
    if len(index.shape) > 1:
        raise IndexError(f"{name}(): Index is supposed to be a vector")
    if index.dtype not in _INDEX_DTYPES:
        raise RuntimeError(f"{name}(): Expected dtype int32 or int64 for index, but got {index.dtype._label}")
    follows = tuple(None if axis == dim else axis for axis in range(len(shape)))
    # PyTorch's type of error depends on which of its loops finds the index.
    is_runtime = not shape[dim] or dim == 1 if name == "index_select" else name == "index_add" and len(shape) > 1
    error = RuntimeError if is_runtime else IndexError
    selected, reader = (*shape[:dim], index.numel, *shape[dim + 1 :]), "" if wraps else "index_select"
    return Selection(selected, follows, (dim,), len(shape) - dim - 1, wraps, error, reader)


def _slices_for(name: str, input: Tensor, dim: int, index: Tensor, source: Tensor) -> Selection:
    chosen = _slices(name, input._layout, dim, index._layout)
    require_same_dtype(name, input, source)
    if (shape := source._layout.shape or (1,)) != chosen.shape:
        dim = chosen.indexed[0]
        miscounted = name == "index_copy" and (len(shape) != len(chosen.shape) or shape[dim] != index.numel())
        raise (IndexError if miscounted else RuntimeError)(
            f"{name}(): source must have self's shape {list(input.shape)} with the number of indices "
            f"({index.numel()}) at dimension {dim}, but has shape {list(source.shape)}"
        )
    return chosen


@op("index_select")
@traits(exact_out=True)
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    chosen = _slices("index_select", input._layout, dim, index._layout)
    if input._layout.shape:
        return selection.read(input, chosen, index)
    if index.numel() != 1:
        raise RuntimeError(f"index_select(): Index to scalar can have only 1 value, got {index.numel()} value(s)")
    return selection.read(input.unsqueeze(0), chosen, index).squeeze(0)


@_with_copying_form("index_add")
def index_add_(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
    chosen = _slices_for("index_add", input, dim, index, source)
    return _write(input, chosen, index, source if alpha == 1 else source * number_like(alpha, source), "sum")


@_with_copying_form("index_copy", cpu_cast="widest")
def index_copy_(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    if index.dtype is not dtypes.int64:
        raise RuntimeError(f"index_copy_(): Expected a long tensor for index, but got {index.dtype._label}")
    return _write(input, _slices_for("index_copy", input, dim, index, source), index, source, "assign")


@_with_copying_form("index_fill", memory_formats.preserve_format)
def index_fill_(input: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    if index.dtype is not dtypes.int64:
        raise IndexError("index_fill_(): Expected dtype int64 for index.")
    if index.ndim > 1 or (isinstance(value, Tensor) and value.ndim):
        raise RuntimeError("index_fill_(): the index must be a vector or a scalar, and the value a scalar")
    writing.require_apart(input, index)
    # Each slice counts once in the value's gradient.
    if graph.differentiated(value) and index.numel() and not is_sample(index):
        index = index.where(index >= 0, index + _ranked(input).size(dim)).unique()
    chosen = _slices("index_fill", input._layout, dim, index._layout, wraps=True)
    selection.write(_ranked(input), chosen, [index], number_like(value, input))
    return input


@_with_copying_form("index_reduce")
def index_reduce_(
    input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    if reduce not in ("prod", "mean", "amax", "amin"):
        raise RuntimeError(f"index_reduce(): it reduces by prod, mean, amax or amin, not by {reduce}.")
    return _reduce(input, _slices_for("index_reduce", input, dim, index, source), index, source, reduce, include_self)


# Single elements, with an index for each.


@shape_cache
def _elements(name: str, input: Layout, dim: int, index: Layout) -> Selection:
    shape, wanted, dim = input.shape or (1,), index.shape or (1,), wrap_dim(dim, len(input.shape))
    if not index.numel:
        return Selection(index.shape, (None,) * len(index.shape), (dim,))
    if index.dtype not in _INDEX_DTYPES:
        raise RuntimeError(f"{name}(): Expected dtype int32/int64 for index, but got {index.dtype}")
    if len(wanted) != len(shape):
        raise RuntimeError("The index needs as many dimensions as the input")
    if any(size > shape[axis] for axis, size in enumerate(wanted) if axis != dim):
        raise RuntimeError(
            f"Expected index {list(index.shape)} to be no larger than self {list(input.shape)} apart from "
            f"dimension {dim}"
        )
    follows = tuple(None if axis == dim else axis for axis in range(len(index.shape)))
    return Selection(index.shape, follows, (dim,), error=RuntimeError, reader="gather")


def _part_for(index: Tensor, input: Tensor, src: Tensor) -> Tensor:
    """The corner of `src` that `index` has positions for."""
    require_same_dtype("scatter", input, src)
    if src._layout.shape == index._layout.shape:
        return src
    if not index.numel():
        return src.flatten()[:0].view(index.shape)
    wanted, src = index._layout.shape or (1,), _ranked(src)
    if len(wanted) != src.ndim or any(size > most for size, most in zip(wanted, src.shape, strict=True)):
        raise RuntimeError(f"Expected index {list(index.shape)} to be no larger than src {list(src.shape)}")
    return src[tuple(map(slice, wanted))].view(index.shape)


def _is_small_table(input: Tensor, dim: int, index: Tensor) -> bool:
    """Whether every row is the same few values, and the indices need no check."""
    layout = input._layout
    if active or graph.tracking(input) or not layout.shape or input.is_complex() or layout.device is not index.device:
        return False
    count = input.size(dim)
    is_table = count == distinct_values(layout) <= lookups.LARGEST_TABLE and input.stride(dim) > 0
    return is_table and index._layout.contiguous and lookups.is_below(index, count)


@op("gather")
@traits(exact_out=True)
def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    if sparse_grad and graph.tracking(input) and input.ndim and index.ndim:
        return _gather_for_sparse_gradient(input, dim, index)
    elements = _elements("gather", input._layout, dim, index._layout)
    if index._storage.pending is not None and _is_small_table(input, dim, index):
        return lookups.looked_up(input.as_strided([input.size(dim)], [input.stride(dim)]), index)
    return selection.read(_ranked(input), elements, index)


def _record_sparse_gather(result: Tensor, input: Tensor, dim: int, index: Tensor) -> None:
    def pull_back(gradient: Tensor, index: Tensor, shape: tuple[int, ...]) -> Tensor:
        places = index.new_ones(index.shape).nonzero().t().contiguous()
        places[dim] = index.flatten()
        return OPS["torch.sparse_coo_tensor"](places, gradient.flatten(), shape, check_invariants=False)

    graph.record(result, "Gather", (input, pull_back, index, input.shape))


_gather_for_sparse_gradient = primitive(backward=_record_sparse_gather, forward=forward.linear)(gather)


@_with_copying_form("scatter")
def scatter_(
    input: Tensor, dim: int, index: Tensor, src: Any = None, *, value: Any = None, reduce: str | None = None
) -> Tensor:
    if (kind := {None: "assign", "add": "sum", "multiply": "prod"}.get(reduce)) is None:
        raise RuntimeError("reduce argument must be either add or multiply.")
    chosen = _elements("scatter", input._layout, dim, index._layout)
    if isinstance(src, Tensor):
        return _write(input, chosen, index, _part_for(index, input, src), kind)
    return _write(input, chosen, index, number_like(value if src is None else src, input), kind)


@_with_copying_form("scatter_add", gpu_cast="widest")
def scatter_add_(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return scatter_(input, dim, index, src, reduce="add")


@_with_copying_form("scatter_reduce")
def scatter_reduce_(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    kind = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    if kind not in ("sum", "prod", "mean", "amax", "amin"):
        raise RuntimeError(f"scatter_reduce(): it reduces by sum, prod, mean, amax or amin, not by {reduce}")
    chosen = _elements("scatter", input._layout, dim, index._layout)
    return _reduce(input, chosen, index, _part_for(index, input, src), kind, include_self)


@op("take_along_dim")
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if indices.dtype is not dtypes.int64:
        raise RuntimeError(f"torch.take_along_dim(): dtype of indices should be Long but got {indices.dtype._label}")
    if dim is None:
        return gather(input.reshape(-1), 0, indices.reshape(-1))
    if input.ndim != indices.ndim:
        raise RuntimeError("torch.take_along_dim(): indices need as many dimensions as the input")
    dim, pair = wrap_dim(dim, input.ndim), (input, indices)
    common = broadcast_shapes(*((*tensor.shape[:dim], *tensor.shape[dim + 1 :]) for tensor in pair))
    input, indices = (tensor.expand((*common[:dim], *tensor.shape[dim : dim + 1], *common[dim:])) for tensor in pair)
    return gather(input, dim, indices % (_ranked(input).shape[dim] or 1))


# Flat positions and masks.


def _flat(name: str, index: Tensor) -> Selection:
    if index.dtype is not dtypes.int64:
        raise RuntimeError(f"{name}(): Expected a long tensor for index, but got {index.dtype._label}")
    return Selection(index._layout.shape, (None,) * index.ndim, (0,), wraps=True)


@op("take")
def take(input: Tensor, index: Tensor) -> Tensor:
    return selection.read(input.reshape(-1), _flat("take", index), index)


@_with_copying_form("put", memory_formats.preserve_format)
def put_(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    require_same_dtype("put_", input, source)
    if source.numel() != index.numel():
        raise IndexError(f"put_(): source has {source.numel()} elements, but index has {index.numel()}")
    flat = input.reshape(-1)
    _write(flat, _flat("put_", index), index, source.reshape(index.shape), "sum" if accumulate else "assign")
    return input if strides.reshaped(input._layout, (-1,)) is not None else input.copy_(flat.view(input.shape))


def _require_mask(name: str, input: Tensor, mask: Tensor) -> None:
    if mask.dtype is not dtypes.bool:
        raise RuntimeError(f"{name}: expected BoolTensor for mask, but got {mask.dtype._label}")
    devices.require_same(input.device, mask.device)


@op("masked_select")
def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    _require_mask("masked_select", input, mask)
    shape = broadcast_shapes(input._layout.shape, mask._layout.shape) or (1,)
    return input.expand(shape)[mask.expand(shape)]


@op("masked_scatter_")
def masked_scatter_(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    _require_mask("masked_scatter", input, mask)
    require_same_dtype("masked_scatter", input, source)
    writing.require_writable(input)
    mask = mask.expand(input.shape)
    if input._layout.backend is None:
        return input
    positions = masks.true_coordinates(mask.reshape(-1)).squeeze(1)
    if len(positions) > source.numel():
        raise RuntimeError("masked_scatter: Number of elements of source < number of ones in mask")
    return put_(input, positions, source.reshape(-1)[: len(positions)])


@op("masked_scatter")
def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    shape = broadcast_shapes(input._layout.shape, mask._layout.shape)
    return masked_scatter_(with_room_for(copied(input, packed(shape, input.dtype, input.device)), source), mask, source)


@op("nonzero")
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    return masks.true_coordinates(_ranked(input)).unbind(1) if as_tuple else argwhere(input)


@op("argwhere")
def argwhere(input: Tensor) -> Tensor:
    return masks.true_coordinates(input)


@op("nonzero_static")
@primitive("nonzero_static.default")
def nonzero_static(input: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    if size < 0:
        raise RuntimeError("nonzero_static: 'size' must be an non-negative integer")
    result = filled(fill_value, packed((size, input.ndim), dtypes.int64, input.device))
    if input._layout.backend is not None:
        found = argwhere(input)[:size]
        result[: len(found)] = found
    return result


@op("torch.unravel_index")
def unravel_index(indices: Tensor, shape: Any) -> tuple[Tensor, ...]:
    sizes = (shape,) if isinstance(shape, int) else shape
    if indices.dtype._kind != "i" or not isinstance(sizes, tuple | list) or not all(type(n) is int for n in sizes):
        raise TypeError("unravel_index: expected 'indices' of an integer dtype, and 'shape' of integers")
    if min(sizes, default=0) < 0:
        raise ValueError(f"'shape' cannot have negative values, but got {tuple(sizes)}")
    return tuple(indices.long() // math.prod(sizes[dim + 1 :]) % size for dim, size in enumerate(sizes))
