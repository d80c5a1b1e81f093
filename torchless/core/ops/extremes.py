"""The largest and smallest values, and where they are. NaN wins, and the first of several equal values."""

from __future__ import annotations

import operator
from typing import Any

from torchless.core.autograd.graph import record, tracking
from torchless.core.dispatch.batching import over_dims
from torchless.core.dispatch.primitive import primitive
from torchless.core.dispatch.traits import traits
from torchless.core.forms.registry import op, op_family
from torchless.core.ops.elementwise import require_tensors
from torchless.core.ops.reductions import total
from torchless.core.primitives import return_types
from torchless.core.primitives.pointwise import elementwise, unstored
from torchless.core.primitives.reducing import by_rows, kept_shape, positions_along, reduced, reduced_dims
from torchless.core.tensor import Tensor, dtypes
from torchless.core.tensor.layout import Shape
from torchless.mappings.kernels.common import reduce_loops, row_reductions

_attains = elementwise(reduce_loops.attains)


def _dims(name: str, input: Tensor, dim: Any, empty_error: type[Exception] = RuntimeError) -> Shape:
    """`empty_error` is for an empty tensor when no dimension is named."""
    if input._layout.dtype.is_complex:
        raise RuntimeError(f"{name}(): does not support complex input")
    dims = reduced_dims(input, dim)
    if not input._layout.numel:
        if dim is None or dim in ((), []):
            raise empty_error(
                f"{name}(): an empty tensor has no extreme. Name a dimension that is not empty with `dim`."
            )
        for named in dims:
            if not input.shape[named]:
                raise IndexError(f"{name}(): Expected reduction dim {named} to have non-zero size.")
    return dims


def _extreme_in_aten(input: Tensor, dims: Shape, kind: str, keepdim: bool, counts_nan: bool = False) -> Any:
    if len(dims) == input.ndim and not keepdim and counts_nan:
        return kind, (input,), {}
    return (f"a{kind}", (input, dims, keepdim), {}) if dims or not input.ndim else None


@primitive(spelling=_extreme_in_aten, batching=over_dims)
def _extreme(input: Tensor, dims: Shape, kind: str, keepdim: bool, counts_nan: bool = False) -> Tensor:
    return reduced(kind, input, dims, input._layout.dtype, keepdim)


@_extreme.backward
def _record_extreme(
    result: Tensor, input: Tensor, dims: Shape, kind: str, keepdim: bool, counts_nan: bool = False
) -> None:
    record(result, kind, (input, _shared_among_ties, input, result, dims, counts_nan))


def _shared_among_ties(gradient: Tensor, input: Tensor, result: Tensor, dims: Shape, counts_nan: bool) -> Tensor:
    kept = kept_shape(input.shape, dims)
    ties = _attains(input, result.reshape(kept)) if counts_nan else input == result.reshape(kept)
    share = gradient.reshape(kept) / total(ties, dims, dtypes.int64, True)
    return share.where(ties, 0) if counts_nan else share * ties


@primitive(
    spelling=lambda input, dims, kind, keepdim: (f"{kind}.dim", (input, *dims, keepdim), {}) if dims else None,
    batching=over_dims,
)
def _located(input: Tensor, dims: Shape, kind: str, keepdim: bool) -> tuple[Tensor, Tensor]:
    """Along one dimension, or none."""
    if both := by_rows(row_reductions.locate, input, dims, keepdim, input._layout.dtype, dtypes.int64, kind=kind):
        return both[0], both[1]
    values = reduced(kind, input, dims, input._layout.dtype, keepdim)
    if not dims:
        return values, input.new_zeros(input.shape, dtype=dtypes.int64)
    found = _attains(unstored(input, input._layout.dtype), values if keepdim else values.unsqueeze(dims[0]))
    candidates = positions_along(input, dims[0]).where(found, input.shape[dims[0]])
    return values, reduced("min", candidates, dims, dtypes.int64, keepdim)


@_located.backward
def _record_located(results: tuple[Tensor, Tensor], input: Tensor, dims: Shape, kind: str, keepdim: bool) -> None:
    record(results[0], kind, (input, _at_indices, results[1], input._layout.shape, dims))


def _at_indices(gradient: Tensor, indices: Tensor, shape: Shape, dims: Shape) -> Tensor:
    if not dims:
        return gradient
    kept = kept_shape(shape, dims)
    broadcast = gradient.reshape(kept).expand(shape)
    return broadcast.where(positions_along(broadcast, dims[0]) == indices.reshape(kept), 0)


@op_family("max", "min")
def _any_form(kind: str, input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Tensor | None = None) -> Any:
    require_tensors(kind, input)
    if other is not None or isinstance(dim, Tensor):
        other = dim if other is None else other
        return input.maximum(other) if kind == "max" else input.minimum(other)
    if dim is None:
        if keepdim:
            raise TypeError(f"{kind}() received an invalid combination of arguments - keepdim needs dim")
        return _extreme(input, _dims(kind, input, None), kind, False, counts_nan=True)
    dims = _dims(kind, input, operator.index(dim))
    return return_types.BY_NAME[kind](_located(input, dims, kind, keepdim))


@op_family("amax", "amin")
@traits(exact_out=True)
def _over_dims(name: str, input: Tensor, dim: Any = (), keepdim: bool = False) -> Tensor:
    return _extreme(input, _dims(name, input, dim), name.removeprefix("a"), keepdim)


@op("aminmax")
@traits(exact_out=True)
def aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Any:
    dims = _dims("aminmax", input, dim)
    return return_types.aminmax([_extreme(input, dims, kind, keepdim, dim is None) for kind in ("min", "max")])


@op_family("argmax", "argmin")
@traits(exact_out=True)
def _position(name: str, input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    if input._layout.dtype is dtypes.bool:
        raise RuntimeError(f"{name}(): does not support bool input")
    kind, dims = name.removeprefix("arg"), _dims(name, input, None if dim is None else operator.index(dim), IndexError)
    if len(dims) <= 1:
        return _located(input.detach() if tracking(input) else input, dims, kind, keepdim)[1]
    index = _located(input.detach().reshape(-1), (0,), kind, False)[1]
    return index.view([1] * input.ndim) if keepdim else index
