"""Fits a product to torchless's own kernel for CPUs with AVX-512, which unlike BLAS copies no weight."""

import math
from collections.abc import Callable

from torchless.core.lazy import fusion
from torchless.core.primitives.pointwise import copied
from torchless.core.tensor import Tensor, dtypes, uninitialised, wrap
from torchless.core.tensor.layout import Layout, packed, strided
from torchless.engine.codegen import llvm
from torchless.mappings.kernels.cpu import panel_products

_LANES = 16
_FEWEST_ROWS, _FEWEST_COLUMNS = 33, 96
_SHORTEST_SUMS = {dtypes.float32: 384, dtypes.bfloat16: 64}  # that make up for transposing the result


def suits(left: Layout, right: Layout) -> bool:
    if len(left.shape) != 2 or llvm.vector_lanes() != _LANES or left.strides[1] != 1 or right.strides[0] != 1:
        return False
    (rows, depth), columns = left.shape, right.shape[1]
    fills_words = not (depth % 2 or left.strides[0] % 2 or right.strides[1] % 2)
    if left.dtype is dtypes.bfloat16 and not (fills_words and llvm.multiplies_bfloat16()):
        return False
    return rows >= _FEWEST_ROWS and columns >= _FEWEST_COLUMNS and depth >= _SHORTEST_SUMS.get(left.dtype, math.inf)


def _in_words(matrix: Tensor, layout: Layout) -> Tensor:
    """`layout` is the matrix's, with its sum along the rows."""
    (lines, depth), together = layout.shape, 4 // layout.dtype.itemsize
    if matrix._offset % together:
        whole = packed(layout.shape, layout.dtype, layout.device)
        return _in_words(copied(wrap(matrix._storage, layout, matrix._offset), whole), whole)
    fusion.readable(matrix._storage)
    words = strided((lines, depth // together), (layout.strides[0] // together, 1), dtypes.float32, layout.device)
    return wrap(matrix._storage, words, matrix._offset // together)


def route(out: Layout, left: Layout, right: Layout) -> Callable[[Tensor, Tensor], Tensor]:
    (rows, depth), paired = left.shape, left.dtype is dtypes.bfloat16
    vectors = min(panel_products.WIDTHS, key=lambda count: -rows % (count * _LANES))
    shape = -(-rows // (vectors * _LANES)), depth // (1 + paired), vectors, _LANES
    arranged = packed(shape, dtypes.float32, out.device)
    by_column = strided(right.shape[::-1], right.strides[::-1], right.dtype, right.device)

    def run(first: Tensor, second: Tensor) -> Tensor:
        panels, result = uninitialised(arranged), uninitialised(out)
        fusion.launch(panel_products.into_panels, [panels], _in_words(first, left))
        weight, work = _in_words(second, by_column), out.numel * depth // 16
        fusion.launch(panel_products.by_panels, [result], panels, weight, work=work, vectors=vectors, paired=paired)
        return result

    return run
