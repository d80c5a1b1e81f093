"""Reductions over dimensions."""

from typing import Any

from torchless.core import dtypes
from torchless.core.autograd.graph import record
from torchless.core.dispatch import op
from torchless.core.layout import Shape, wrap_dims
from torchless.core.reducing import reduced
from torchless.core.tensor import Tensor


def _dims(input: Tensor, dim: Any) -> Shape:
    """No dimensions mean all of them."""
    named = () if dim is None else wrap_dims(dim, input.ndim)
    return named if named and input.ndim else tuple(range(input.ndim))


@op("sum")
def sum(input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    dims, shape = _dims(input, dim), input.shape
    source = input if dtype is None else input.to(dtype)
    result = reduced("sum", source, dims, dtypes.int64 if dtype is None and input.dtype._kind in "bi" else source.dtype)
    record(result, "Sum", (source, lambda gradient: gradient.expand(shape)))
    return result if keepdim else result.squeeze(dims)


@op("Tensor.sum_to_size")
def sum_to_size(input: Tensor, *size: Any) -> Tensor:
    shape = tuple(size[0]) if len(size) == 1 and isinstance(size[0], tuple | list) else size
    added = input.ndim - len(shape)
    if added < 0 or any(wanted not in (1, own) for wanted, own in zip(shape, input.shape[added:], strict=True)):
        raise RuntimeError(f"size {list(shape)} is not expandable to size {list(input.shape)}.")
    dims = [dim for dim, own in enumerate(input.shape) if dim < added or shape[dim - added] != own]
    return (sum(input, dims, True) if dims else input).view(shape)
