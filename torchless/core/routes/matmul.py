"""Poses matmuls. Autograd is not told."""

from __future__ import annotations

from torchless.core.lazy import blocking, fusion
from torchless.core.lazy.generating import filled
from torchless.core.primitives.settings import route_cache
from torchless.core.routes.problems import Blocks, Matmul, Route, ScaledMatmul
from torchless.core.routes.selection import select
from torchless.core.tensor import Tensor, dtypes, viewed
from torchless.core.tensor.layout import Layout, packed

_SMALLEST_QUANTISED = 1 << 16  # values. A smaller matrix is stored
_MOST_QUANTISED_BYTES = 1.5  # read for each value


def multiply(a: Tensor, b: Tensor, dtype: dtypes.dtype) -> Tensor:
    """(*batch, m, k) times (*batch, k, n). The result is contiguous, in their dtype or its opmath dtype."""
    return route(a._layout, b._layout, dtype)(a, b)


@route_cache
def route(a: Layout, b: Layout, dtype: dtypes.dtype, blocks: Blocks | None = None) -> Route:
    """`multiply` for these layouts."""
    out = packed((*a.shape[:-1], b.shape[-1]), dtype, a.device)
    if a.backend is None or not out.numel * a.shape[-1]:
        return lambda *operands: filled(0, out)
    found = select(problem := Matmul(out, a, b, None, blocks))
    if found is None and problem.kind == "float8 matmul":
        return lambda *operands: multiply(viewed(operands[0], a).float(), viewed(operands[1], b).float(), dtype)
    assert found is not None
    return found


@route_cache
def special_route(
    a: Layout, b: Layout, dtype: dtypes.dtype, bias: Layout | None = None, blocks: Blocks | None = None
) -> Route | None:
    """For what not every device has a kernel for: a fused bias, int8 summed in int32, or float8 in float32."""
    problem = Matmul(packed((*a.shape[:-1], b.shape[-1]), dtype, a.device), a, b, bias, blocks)
    return select(problem) if a.backend and problem.work else None


@route_cache
def scaled_route(a: Layout, b: Layout, dtype: dtypes.dtype, bias: Layout | None) -> Route | None:
    problem = ScaledMatmul(packed((a.shape[0], b.shape[1]), dtype, a.device), a, b, bias)
    return select(problem) if a.backend and problem.work else None


def multiply_quantised(a: Tensor, b: Tensor, dtype: dtypes.dtype, bias: Tensor | None = None) -> Tensor | None:
    """`multiply`, plus any bias, which leaves `b` pending. None unless its steps compute it from far fewer bytes."""
    matrix = b._layout
    is_large = len(matrix.shape) == 2 and matrix.numel >= _SMALLEST_QUANTISED
    if not is_large or not a.numel() or dtypes.opmath(dtype) is not dtypes.float32:
        return None
    view, leading, sources = blocking.blocked(b.t() if matrix.strides[0] < matrix.strides[1] else b)
    layouts = tuple(layout for _, layout, _ in sources)
    nbytes = sum(blocking.distinct_values(layout) * layout.dtype.itemsize for layout in layouts)
    if not sources or nbytes > _MOST_QUANTISED_BYTES * matrix.numel:
        return None
    for storage in (*(source[0] for source in sources), a._storage):
        if storage is not None:
            fusion.materialise(storage)
    blocks = Blocks(view._layout, leading, layouts)
    if bias is None:
        return route(a._layout, matrix, dtype, blocks)(a, b)
    if biased := special_route(a._layout, matrix, dtype, bias._layout, blocks):
        return biased(a, b, bias)
    return route(a._layout, matrix, dtypes.opmath(dtype), blocks)(a, b).add(bias).to(dtype)


def operand_dtype(layout: Layout, dtype: dtypes.dtype) -> dtypes.dtype:
    """`dtype`, or its opmath dtype on a device that would only widen it again to multiply it."""
    return dtype if layout.backend is None or layout.backend.multiplies_halves else dtypes.opmath(dtype)
