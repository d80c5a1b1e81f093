"""Sums, means, products and tests over dimensions."""

from __future__ import annotations

import math
from typing import Any

from torchless.core.autograd import forward
from torchless.core.autograd.graph import mode, record, record_one
from torchless.core.dispatch.batching import along_dim, over_dims
from torchless.core.dispatch.primitive import primitive
from torchless.core.dispatch.state import active
from torchless.core.dispatch.traits import autocast
from torchless.core.forms.registry import op, op_family
from torchless.core.ops.scans import accumulated, product_before, scanned
from torchless.core.ops.views import unsafe_view
from torchless.core.primitives.pointwise import elementwise, unstored
from torchless.core.primitives.reducing import (
    LONGEST_PLAIN_SUM,
    as_kept,
    by_rows,
    count_over,
    kept_shape,
    reduced,
    reduced_dims,
)
from torchless.core.tensor import Tensor, devices, dtypes, memory_formats, wrap
from torchless.core.tensor.layout import Shape, expanded, sizes_of
from torchless.core.tensor.shape_caches import shape_cache
from torchless.mappings.kernels.common import row_reductions

_times_softmax = elementwise(row_reductions.logsumexp_backward).of_three


def _total_in_aten(input: Tensor, dims: Shape, dtype: dtypes.dtype, keepdim: bool, divisor: float | None = None) -> Any:
    name = "sum" if divisor is None else "mean" if divisor == count_over(input, dims) else None
    if name is None or (input.ndim and not dims):
        return None
    args = (input,) if len(dims) == input.ndim and not keepdim else (input, dims, bool(keepdim))
    return name, args, {"dtype": None if dtype is accumulated(input, None)[1] else dtype}


@primitive(spelling=_total_in_aten, forward=forward.linear, batching=over_dims)
def total(input: Tensor, dims: Shape, dtype: dtypes.dtype, keepdim: bool, divisor: float | None = None) -> Tensor:
    """The sum over wrapped `dims`. It is rounded to `dtype` once, after any division."""
    return reduced("sum", input, dims, dtype, keepdim, divisor)


@total.backward
def _record_total(result: Tensor, input: Tensor, dims: Shape, dtype: Any, keepdim: bool, divisor: Any = None) -> None:
    label = "SumBackward0" if divisor is None else "MeanBackward0"
    record_one(result, label, input, _broadcast, (input._layout.shape, dims, divisor))


def _broadcast(gradient: Tensor, shape: Shape, dims: Shape, divisor: float | None) -> Tensor:
    gradient = gradient if divisor is None else gradient / divisor
    gradient = as_kept(gradient, shape, dims) if 0 < gradient._layout.rank < len(shape) else gradient
    if active or mode.enabled:
        return gradient.expand(shape)
    return wrap(gradient._storage, expanded(gradient._layout, shape), gradient._offset)


@op("sum")
@autocast(gpu="float32")
def sum(input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    source, dtype = accumulated(input, dtype)
    return total(source, reduced_dims(input, dim), dtype, keepdim)


@shape_cache
def _broadcast_dims(whole: Shape, shape: Shape) -> Shape:
    added = len(whole) - len(shape)
    if added < 0 or any(wanted not in (1, length) for wanted, length in zip(shape, whole[added:])):
        raise RuntimeError(f"size {list(shape)} is not expandable to size {list(whole)}.")
    return tuple(dim for dim, length in enumerate(whole) if dim < added or shape[dim - added] != length)


@op("Tensor.sum_to_size")
def sum_to_size(input: Tensor, *sizes: Any, size: Any = None) -> Tensor:
    shape, layout = sizes_of(sizes if size is None else size), input._layout
    dims, added = _broadcast_dims(layout.shape, shape), layout.rank - len(shape)
    if dims and added in (0, len(dims)) and layout.dtype._kind == "f" and not active:  # no view is needed
        return total(input, dims, layout.dtype, not added)
    summed = sum(input, dims, True) if dims or not shape else input
    return summed.view(shape) if added else summed


def _inexact(name: str, input: Tensor, dtype: Any) -> dtypes.dtype:
    dtype = input._layout.dtype if dtype is None else dtypes.parse(dtype)
    if dtype._kind in "bi":
        raise RuntimeError(
            f"{name}() needs a floating point or complex dtype, of the input or as `dtype=`. Got: {dtype._label}"
        )
    return dtype


@op("mean")
def mean(input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    dims = reduced_dims(input, dim)
    return total(input, dims, _inexact("mean", input, dtype), keepdim, count_over(input, dims))


@op("nansum")
def nansum(input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    values = unstored(input, input._layout.dtype)
    return sum(values.masked_fill(values.isnan(), 0), dim, keepdim, dtype=dtype)


@op("nanmean")
def nanmean(input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    _inexact("nanmean", input, None)
    return nansum(input, dim, keepdim, dtype=_inexact("nanmean", input, dtype)) / sum(~input.isnan(), dim, keepdim)


@op("prod")
@autocast("float32")
def prod(input: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    if isinstance(dim, tuple | list):
        raise TypeError("prod(): argument 'dim' must be int, not a sequence")
    dims, (source, dtype) = reduced_dims(input, dim), accumulated(input, dtype)
    if dim is not None and dims:
        return _product(source, dims[0], dtype, keepdim)
    result = _product(source.reshape(-1), 0, dtype, False)
    return unsafe_view(result, [1] * input.ndim) if keepdim else result


@primitive(
    spelling=lambda input, dim, dtype, keepdim: ("prod", (input, dim, keepdim), {"dtype": dtype}), batching=along_dim
)
def _product(input: Tensor, dim: int, dtype: dtypes.dtype, keepdim: bool) -> Tensor:
    if not dtype.is_complex or not input.numel():
        return reduced("product", input, (dim,), dtype, keepdim)
    last = scanned(input, dim, "product", dtype).narrow(dim, -1, 1)  # the reduction kernel takes the two parts singly
    return (last if keepdim else last.squeeze(dim)).clone(memory_format=memory_formats.contiguous_format)


@_product.backward
def _record_product(result: Tensor, input: Tensor, dim: int, *_: Any) -> None:
    record(result, "Prod", (input, _product_gradient, input, dim))


def product_of_others(input: Tensor, dim: int) -> Tensor:
    return product_before(input, dim) * product_before(input.flip(dim), dim).flip(dim)


def _product_gradient(gradient: Tensor, input: Tensor, dim: int) -> Tensor:
    return gradient.reshape(kept_shape(input.shape, (dim,))) * product_of_others(input, dim).conj()


@primitive(spelling=lambda input, dims, name, keepdim: (name, (input, dims, bool(keepdim)), {}), batching=over_dims)
def _tested(input: Tensor, dims: Shape, name: str, keepdim: bool) -> Tensor:
    result = reduced("sum" if name == "any" else "product", input, dims, dtypes.bool, keepdim)
    return result.to(dtypes.uint8) if input._layout.dtype is dtypes.uint8 else result


@op_family("any", "all")
def _test(name: str, input: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    """Unlike other reductions, these take an empty `dim` to mean no dimensions."""
    dims = () if isinstance(dim, tuple | list) and not dim else reduced_dims(input, dim)
    return _tested(input, dims, name, keepdim)


@op("count_nonzero")
def count_nonzero(input: Tensor, dim: Any = None) -> Tensor:
    return sum(unstored(input, dtypes.bool), dim)


@op("equal")
def equal(input: Tensor, other: Tensor) -> bool:
    if not isinstance(input, Tensor) or not isinstance(other, Tensor):
        raise TypeError(f"equal(): arguments must be tensors, not {type(input).__name__} and {type(other).__name__}")
    devices.require_same(input.device, other.device)
    return input.shape == other.shape and bool((unstored(input, input.dtype) == unstored(other, other.dtype)).all())


@op("allclose")
def allclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    return bool(_test("all", input.isclose(other, rtol, atol, equal_nan)))


@op("logsumexp", "torch.special.logsumexp")
@autocast(gpu="float32")
def logsumexp(input: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    source = input.to(dtypes.default) if input.dtype._kind in "bi" else input
    return _logsumexp(source, reduced_dims(input, dim), keepdim)


@primitive(
    spelling=lambda input, dims, keepdim: ("logsumexp", (input, dims, keepdim), {}) if dims else None,
    batching=over_dims,
)
def _logsumexp(source: Tensor, dims: Shape, keepdim: bool) -> Tensor:
    layout, count = source._layout, count_over(source, dims)
    kernel = (
        row_reductions.logsumexp_of_short if count <= row_reductions.SHORT < layout.numel else row_reductions.logsumexp
    )
    is_plain = layout.dtype.is_floating_point and count <= LONGEST_PLAIN_SUM
    if is_plain and (found := by_rows(kernel, source, dims, keepdim, layout.dtype)):
        return found[0]
    values = unstored(source, dtypes.opmath(source.dtype))
    top = reduced("max", values, dims, values.dtype.to_real())
    top = top.where(top.abs() < math.inf, 0)
    sums = total((values - top).exp(), dims, values.dtype, keepdim)
    return (sums.log() + top.view(sums.shape)).to(source.dtype)


@_logsumexp.backward
def _record_logsumexp(result: Tensor, input: Tensor, dims: Shape, keepdim: bool) -> None:
    record_one(result, "LogsumexpBackward0", input, _logsumexp_gradient, [input, result, dims], (0, 1))


def _logsumexp_gradient(gradient: Tensor, input: Tensor, result: Tensor, dims: Shape) -> Tensor:
    gradient, result = as_kept(gradient, shape := input._layout.shape, dims), as_kept(result, shape, dims)
    if active or input._layout.dtype.is_complex:
        return gradient * (input - result).exp().conj()
    return _times_softmax(gradient, input, result)


@op("trace")
@autocast(cpu="float32")
def trace(input: Tensor) -> Tensor:
    if input.ndim != 2:
        raise RuntimeError(f"trace: expected a matrix, but got tensor with dim {input.ndim}")
    return sum(input.diagonal())
