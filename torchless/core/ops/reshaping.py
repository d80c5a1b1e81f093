"""Views made from the basic ones, with their in-place, copying and scattering forms."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from typing import Any

from torchless.core.autograd import graph, versions
from torchless.core.autograd.view_gradients import require_overwritable
from torchless.core.dispatch import state
from torchless.core.dispatch.batching import Batch, shifted, with_room_for
from torchless.core.dispatch.primitive import Function
from torchless.core.dispatch.traits import autocast
from torchless.core.forms.registry import OPS, op, op_family
from torchless.core.lazy.observing import warn
from torchless.core.ops import views
from torchless.core.primitives.pointwise import copied
from torchless.core.primitives.viewing import subset_primitive, view_of, view_primitive
from torchless.core.tensor import Tensor, dtypes, math_bits, memory_formats, strides
from torchless.core.tensor.layout import Size, broadcast_shapes, packed, sizes_of, strided, wrap_dim
from torchless.errors import UnsupportedError


@op("Tensor.view_as")
def view_as(input: Tensor, other: Tensor) -> Tensor:
    return views.view(input, other._layout.shape)


@op("Tensor.reshape_as")
def reshape_as(input: Tensor, other: Tensor) -> Tensor:
    return views.reshape(input, other._layout.shape)


@op("Tensor.expand_as")
def expand_as(input: Tensor, other: Tensor) -> Tensor:
    return views.expand(input, other._layout.shape)


@op("ravel")
def ravel(input: Tensor) -> Tensor:
    return views.view(input.contiguous(), -1)


@op("swapaxes")
def swapaxes(input: Tensor, axis0: int, axis1: int) -> Tensor:
    return views.transpose(input, axis0, axis1)


def _matrices_transposed(input: Tensor) -> Tensor:
    if input.ndim == 1:
        raise RuntimeError("a vector has no .mT or .mH, which swap the last two dimensions")
    return input.transpose(-2, -1) if input.ndim else input


@op("adjoint")
def adjoint(input: Tensor) -> Tensor:
    return _matrices_transposed(input).conj()


def _matrix_adjoint(input: Tensor) -> Tensor:
    if input.ndim not in (0, 2):
        raise RuntimeError(f"tensor.H is only supported on matrices (2-D tensors). Got {input.ndim}-D tensor.")
    return adjoint(input)


def _diagonal_each(call: Function, batch: Batch, input: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    return call(batch.whole(input), offset, shifted(dim1, input), shifted(dim2, input))


@op("diagonal")
@subset_primitive("diagonal.default", batching=_diagonal_each)
def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    source = input._layout
    first, second = wrap_dim(dim1, input.ndim), wrap_dim(dim2, input.ndim)
    if first == second:
        raise RuntimeError(f"diagonal dimensions cannot be identical {dim1}, {dim2}")
    row, column = max(-offset, 0), max(offset, 0)
    length = max(min(source.shape[first] - row, source.shape[second] - column), 0)
    rest = strides.dropped(strides.dropped(source, max(first, second)), min(first, second))
    layout = strides.replaced(rest, len(rest.shape), 0, (length, source.strides[first] + source.strides[second]))
    skipped = row * source.strides[first] + column * source.strides[second] if length else 0
    return view_of(input, layout, input._offset + skipped, diagonal, offset, dim1, dim2)


def _as_complex(gradient: Tensor, parent: Any) -> Tensor:
    """A gradient may start anywhere, and a complex value only at an even position."""
    return view_as_complex(gradient.clone(memory_format=memory_formats.contiguous_format))


@op("torch.view_as_real")
@view_primitive("view_as_real", adjoint=_as_complex, batching=views.of_wholes)
def view_as_real(input: Tensor) -> Tensor:
    source = input._layout
    if not source.dtype.is_complex:
        raise RuntimeError("view_as_real is only supported for complex tensors")
    if source.math_bits & math_bits.CONJUGATE:
        raise RuntimeError(
            "view_as_real cannot view a conjugate view, whose memory does not hold its values. Call resolve_conj() "
            "first, which makes a copy."
        )
    steps = (*(2 * step for step in source.strides), 1)
    layout = strided((*source.shape, 2), steps, source.dtype.to_real(), source.device)
    return view_of(input, math_bits.with_bits(layout, source.math_bits), 2 * input._offset, view_as_real)


@op("torch.view_as_complex")
@autocast(cpu="float32")
@view_primitive("view_as_complex", adjoint=lambda gradient, _: view_as_real(gradient), batching=views.of_wholes)
def view_as_complex(input: Tensor) -> Tensor:
    source = input._layout
    if source.dtype not in (dtypes.float16, dtypes.float32, dtypes.float64):
        raise RuntimeError(f"view_as_complex is only supported for half, float and double tensors, not {source.dtype}")
    if source.shape[-1:] != (2,) or source.strides[-1] != 1:
        raise RuntimeError("Tensor must have a last dimension of size 2 with stride 1")
    if input._offset % 2 or any(step % 2 for size, step in zip(source.shape, source.strides[:-1]) if size != 1):
        raise RuntimeError("Tensor must have a storage_offset, and strides but the last, divisible by 2")
    steps = tuple(step // 2 for step in source.strides[:-1])
    layout = strided(source.shape[:-1], steps, source.dtype.to_complex(), source.device)
    return view_of(input, math_bits.with_bits(layout, source.math_bits), input._offset // 2, view_as_complex)


def _part(input: Tensor, index: int) -> Tensor:
    """The imaginary part of a conjugate view is a negative view."""
    if not input._layout.math_bits & math_bits.CONJUGATE:
        return views.select(view_as_real(input), -1, index)
    pairs = view_as_real(input.conj())
    return views.select(pairs._neg_view() if index else pairs, -1, index)


@op("torch.real")
def real(input: Tensor) -> Tensor:
    return _part(input, 0) if input.dtype.is_complex else input


@op("torch.imag")
def imag(input: Tensor) -> Tensor:
    if not input.dtype.is_complex:
        raise RuntimeError("imag is not implemented for tensors with non-complex dtypes.")
    return _part(input, 1)


def _part_property(name: str) -> property:
    part = OPS[f"torch.{name}"]
    return property(part, lambda input, value: part(input).__setitem__(..., value))


Tensor.T = property(lambda input: input.permute(*range(input._layout.rank - 1, -1, -1) or [()]))
Tensor.mT, Tensor.H, Tensor.mH = property(_matrices_transposed), property(_matrix_adjoint), property(adjoint)
Tensor.real, Tensor.imag = _part_property("real"), _part_property("imag")


def at_least(rank: int, input: Tensor) -> Tensor:
    while input.ndim < rank:
        input = input.unsqueeze(-1 if input.ndim == 2 else 0)
    return input


@op_family("torch.atleast_1d", "torch.atleast_2d", "torch.atleast_3d")
def _each_at_least(name: str, *tensors: Any) -> Any:
    raised = tuple(at_least(int(name[-2]), tensor) for tensor in _unpacked(tensors))
    return raised[0] if len(tensors) == 1 and isinstance(tensors[0], Tensor) else raised


def _unpacked(tensors: tuple[Any, ...]) -> Any:
    return tensors[0] if len(tensors) == 1 and isinstance(tensors[0], tuple | list) else tensors


@op("torch.broadcast_shapes")
def common_shape(*shapes: Any) -> Size:
    given = [sizes_of([shape]) for shape in shapes]
    if any(size < 0 for shape in given for size in shape):
        raise ValueError("Attempting to broadcast a dimension with negative length!")
    return Size(broadcast_shapes(*given))


@op("torch.broadcast_tensors")
def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    shape = broadcast_shapes(*(tensor._layout.shape for tensor in tensors))
    return tuple(tensor if tensor._layout.shape == shape else views.expand(tensor, shape) for tensor in tensors)


@op("torch.meshgrid")
def meshgrid(*tensors: Any, indexing: str | None = None) -> tuple[Tensor, ...]:
    vectors = _unpacked(tensors)
    if not vectors or any(vector.ndim > 1 for vector in vectors):
        raise RuntimeError("torch.meshgrid: Expected a non-empty list of 0D or 1D tensors")
    if len({(vector.dtype, vector.device) for vector in vectors}) > 1:
        raise RuntimeError("meshgrid expects all tensors to have the same dtype and device")
    if indexing is None:
        warn("torch.meshgrid: in an upcoming release, it will be required to pass the indexing argument.", stacklevel=3)
    elif indexing not in ("ij", "xy"):
        raise RuntimeError(f'torch.meshgrid: indexing must be one of "xy" or "ij", but received: {indexing}')
    dims = list(range(len(vectors)))
    if indexing == "xy":
        dims[:2] = reversed(dims[:2])
    shape = [vectors[dim].numel() for dim in dims]
    return tuple(
        vector.view([size if other == dim else 1 for other, size in enumerate(shape)]).expand(shape)
        for vector, dim in zip(vectors, dims, strict=True)
    )


def _cuts(*spellings: Any) -> Any:
    if len(given := [cuts for cuts in spellings if cuts is not None]) != 1:
        raise TypeError("a split takes either the number of sections or the indices between them")
    return given[0]


@op("tensor_split")
def tensor_split(
    input: Tensor, indices_or_sections: Any = None, dim: int = 0, *, sections: Any = None, indices: Any = None
) -> tuple[Tensor, ...]:
    cuts = _cuts(indices_or_sections, sections, indices)
    if isinstance(cuts, Tensor):
        if cuts.dtype is not dtypes.int64 or cuts.ndim > 1:
            raise RuntimeError("tensor_split expected a zero-dimensional or one-dimensional long tensor")
        cuts = cuts.tolist()
    if not input.ndim:
        raise RuntimeError("tensor_split expected at least a 1-dimensional tensor, but got a tensor with 0 dims")
    if isinstance(cuts, tuple | list):
        return tuple(views.sliced(input, dim, start, end) for start, end in itertools.pairwise([0, *cuts, None]))
    if (count := operator.index(cuts)) <= 0:
        raise RuntimeError(f"number of sections must be larger than 0, got {count}")
    length, longer = divmod(input.size(dim), count)
    return views.split_with_sizes(input, [length + (piece < longer) for piece in range(count)], dim)


@op_family("hsplit", "vsplit", "dsplit")
def _even_split(
    name: str, input: Tensor, indices_or_sections: Any = None, *, sections: Any = None, indices: Any = None
) -> tuple[Tensor, ...]:
    cuts = _cuts(indices_or_sections, sections, indices)
    least_rank, dim = {"hsplit": (1, min(input.ndim - 1, 1)), "vsplit": (2, 0), "dsplit": (3, 2)}[name]
    if input.ndim < least_rank:
        raise RuntimeError(f"torch.{name} requires a tensor with at least {least_rank} dimensions, not {input.ndim}")
    if not isinstance(cuts, tuple | list) and (not (count := operator.index(cuts)) or input.shape[dim] % count):
        raise RuntimeError(f"torch.{name}: the size {input.shape[dim]} is not divisible by {count}")
    return tensor_split(input, cuts, dim)


def _in_place_form(view: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def restride_(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if tracked := graph.tracking(input):
            require_overwritable(input)
        if type(input._storage) is state.WrapperStorage:
            raise UnsupportedError(
                f"{view.__name__}_ cannot be recorded for a {type(input).__name__}. Use {view.__name__}."
            )
        with state.changed(hidden=True):
            former = graph.alias(input)
            former._base, former._history = input._base, input._history
            former._viewed_at = getattr(input, "_viewed_at", 0)
            result = view(former, *args, **kwargs)
        versions.count_change(input)
        input._storage, input._layout, input._offset = result._storage, result._layout, result._offset
        if state.active:
            graph.attached(input).tangents = graph.tangents(result)
        if tracked:
            input._history = result._history
        return input

    return restride_


def _copying_form(view: Callable[..., Any]) -> Callable[..., Any]:
    def fresh(part: Tensor) -> Tensor:
        return copied(part, packed(part._layout.shape, part.dtype, part.device))

    def copy(*args: Any, **kwargs: Any) -> Any:
        result = view(*args, **kwargs)
        return fresh(result) if isinstance(result, Tensor) else tuple(map(fresh, result))

    return copy


def _narrowed_for_copy(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    if dim >= input.ndim:
        raise RuntimeError(f"narrow_copy(): dimension {dim} is out of range for a tensor with {input.ndim}")
    return views.narrow(input, dim, start, length)


def _scattering_form(view: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def scatter(input: Tensor, src: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result = with_room_for(input.clone(), src)
        return _filled_through(result, view(result, *args, **kwargs), src)

    return scatter


def _filled_through(result: Tensor, window: Tensor, src: Tensor) -> Tensor:
    if window.shape != src.shape:
        raise RuntimeError(
            f"src does not fit the part that it replaces: src size = {list(src.shape)}, "
            f"slice size = {list(window.shape)}"
        )
    window.copy_(src)
    return result


@op("as_strided_scatter")
def as_strided_scatter(input: Tensor, src: Tensor, size: Any, stride: Any, storage_offset: int | None = None) -> Tensor:
    """Positions count from the start of the input's storage, so all of that is copied."""
    layout = input._layout
    if layout.repeats():
        result = input.clone()
    else:
        whole = views.as_strided(input, [input._storage.nbytes // layout.dtype.itemsize], [1], 0).clone()
        result = views.as_strided(whole, layout.shape, layout.strides, input._offset)
    return _filled_through(result, views.as_strided(result, size, stride, storage_offset), src)


for _name in ("squeeze", "unsqueeze", "t", "transpose", "swapdims", "swapaxes", "as_strided"):
    op(f"{_name}_")(_in_place_form(OPS[f"Tensor.{_name}"].implementation))  # type: ignore[attr-defined]
for _view in (
    *(views.as_strided, views.expand, views.permute, views.select, views.split, views.split_with_sizes, views.squeeze),
    *(views.t, views.transpose, views.unbind, views.unfold, views.unsqueeze, views.detach),
    *(diagonal, view_as_complex),
):
    op(f"torch.{_view.__name__}_copy")(_copying_form(_view))
op("torch.view_copy")(_copying_form(lambda input, *args, **kwargs: input.contiguous().view(*args, **kwargs)))
op("torch.view_as_real_copy")(_copying_form(lambda input: view_as_real(math_bits.resolved(input))))
op("narrow_copy")(_copying_form(_narrowed_for_copy))
op("torch.slice_copy")(_copying_form(views.sliced))
op("torch.alias_copy")(_copying_form(lambda input: input))
for _name, _view in (("slice", views.sliced), ("select", views.select), ("diagonal", diagonal)):
    op(f"{_name}_scatter")(_scattering_form(_view))
