"""Finite differences, and the trapezoidal rule."""

from __future__ import annotations

from typing import Any

from torchless.core.forms.registry import OPS, op
from torchless.core.tensor import Tensor, dtypes
from torchless.core.tensor.layout import wrap_dim, wrap_dims


def _neighbours(input: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """All but the last along `dim`, and all but the first."""
    count = max(input.size(dim) - 1, 0)
    return input.narrow(dim, 0, count), input.narrow(dim, input.size(dim) - count, count)


@op("diff")
def diff(
    input: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Tensor:
    if not input.ndim or n < 0:
        raise RuntimeError("diff expects input to be at least one-dimensional, and an order that is not negative")
    dim, pieces = wrap_dim(dim, input.ndim), [piece for piece in (prepend, input, append) if piece is not None]
    if any(piece.ndim != input.ndim for piece in pieces):
        raise RuntimeError("diff: prepend and append need as many dimensions as the input")
    if not n:
        return input.clone()
    result = OPS["torch.cat"](pieces, dim) if len(pieces) > 1 else input
    for _ in range(min(n, max(result.shape[dim], 1))):
        earlier, later = _neighbours(result, dim)
        result = later != earlier if result.dtype is dtypes.bool else later - earlier
    return result


def _doubled_areas(y: Tensor, x: Tensor | None, dx: Any, dim: int) -> Tensor:
    if y.dtype is dtypes.bool or (x is not None and x.dtype is dtypes.bool):
        raise RuntimeError("trapezoid: `x` and `y` must hold numbers, not booleans")
    dim = y._existing_dim(dim)
    earlier, later = _neighbours(y, dim)
    if x is None:
        return (earlier + later) * (1 if dx is None else dx)
    if dx is not None:
        raise TypeError("trapezoid() received an invalid combination of arguments - got both x and dx")
    if x.ndim == 1 and y.shape[dim] not in (0, len(x)):
        raise RuntimeError("trapezoid: `x` must be as long as `y` is along `dim`")
    x = x.view(len(x), *[1] * (y.ndim - dim - 1)) if x.ndim == 1 else x
    return (earlier + later) * diff(x[(None,) * (y.ndim - x.ndim)], 1, dim)


@op("torch.trapezoid", "torch.trapz")
def trapezoid(y: Tensor, x: Tensor | None = None, dim: int = -1, *, dx: Any = None) -> Tensor:
    return _doubled_areas(y, x, dx, dim).sum(wrap_dim(dim, y.ndim)) / 2


@op("torch.cumulative_trapezoid")
def cumulative_trapezoid(y: Tensor, x: Tensor | None = None, *, dx: Any = None, dim: int = -1) -> Tensor:
    return _doubled_areas(y, x, dx, dim).cumsum(wrap_dim(dim, y.ndim)) / 2


def _derivative(values: Tensor, spacing: Any, edge_order: int) -> Tensor:
    """Along the last dimension. Inside, and at second-order edges, it is that of a parabola through three points."""
    if not isinstance(spacing, Tensor) or not spacing.ndim:
        slopes, before, after = diff(values) / spacing, 0.5, 0.5
    elif spacing.shape != values.shape[-1:]:
        raise RuntimeError("torch.gradient expected each element of spacing to have one coordinate for each value")
    else:
        steps = diff(spacing)
        slopes, before = diff(values) / steps, steps[:-1] / (steps[:-1] + steps[1:])
        after = 1 - before
    earlier, later = _neighbours(slopes, -1)
    first, last = slopes[..., :1], slopes[..., -1:]
    if edge_order == 2:
        first, last = first - ((later - earlier) * before)[..., :1], last + ((later - earlier) * after)[..., -1:]
    return OPS["torch.cat"]([first, earlier * after + later * before, last], -1)


@op("torch.gradient")
def gradient(input: Tensor, *, spacing: Any = 1, dim: Any = None, edge_order: int = 1) -> tuple[Tensor, ...]:
    dims = range(input.ndim) if dim is None else wrap_dims(dim, input.ndim)
    spacings = spacing if isinstance(spacing, tuple | list) else [1 if spacing is None else spacing] * len(dims)
    if input.dtype is dtypes.uint8:
        raise RuntimeError("torch.gradient does not support uint8 input.")
    if len(spacings) != len(dims):
        raise RuntimeError(f"torch.gradient expected one spacing, or one for each of {len(dims)} dimensions")
    if edge_order not in (1, 2) or any(input.size(dim) <= edge_order for dim in dims):
        raise RuntimeError("torch.gradient expected an edge_order of 1 or 2, and more values than that in each dim")
    return tuple(
        _derivative(input.transpose(dim, -1), step, edge_order).transpose(dim, -1).contiguous()
        for dim, step in zip(dims, spacings)
    )
