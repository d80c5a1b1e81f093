"""Poses the Cholesky, LU and QR factorisations, and the work on their factors, to the CPU. Autograd is not told.

The results are LAPACK's: matrices are stored by columns, and pivots and `info` count from 1.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torchless.core.lazy import fusion
from torchless.core.lazy.generating import filled, positions
from torchless.core.primitives.pointwise import copied
from torchless.core.routes.linear_algebra import identity
from torchless.core.routes.problems import Routine
from torchless.core.routes.selection import cached_route
from torchless.core.tensor import Tensor, allocated, dtypes, uninitialised
from torchless.core.tensor.layout import Layout, Shape, broadcast_shapes, by_columns_layout, packed
from torchless.core.tensor.shape_caches import shape_cache


class _Layouts(NamedTuple):
    factors: Layout
    pivots: Layout
    diagonal: Layout
    info: Layout


@shape_cache
def _layouts_for(A: Layout) -> _Layouts:
    (*batch, rows, columns), device = A.shape, A.device
    pivots, diagonal = (packed((*batch, min(rows, columns)), dtype, device) for dtype in (dtypes.int32, A.dtype))
    return _Layouts(
        by_columns_layout(A.shape, A.dtype, device), pivots, diagonal, packed(A.shape[:-2], dtypes.int32, device)
    )


def _run(name: str, out: Tensor, *others: Tensor, options: tuple[Any, ...] = ()) -> Tensor:
    if route := cached_route(Routine(out._layout, tuple([each._layout for each in others]), name, options)):
        fusion.writable(out._storage)
        route(out, *others)
    return out


def _new(layout: Layout) -> Tensor:
    return allocated(layout) if layout.backend and layout.numel else uninitialised(layout)


def _new_info(layouts: _Layouts) -> Tensor:
    return _new(layouts.info) if layouts.factors.numel else filled(0, layouts.info)


def _working_copy(matrices: Tensor, shape: Shape | None = None) -> Tensor:
    layout = matrices._layout
    return copied(matrices, by_columns_layout(shape or layout.shape, layout.dtype, layout.device))


def cholesky(A: Tensor) -> tuple[Tensor, Tensor]:
    """The lower factors, and the order of each matrix's first leading minor that is not positive-definite."""
    layouts = _layouts_for(A._layout)
    return _run("potrf", copied(A, layouts.factors), info := _new_info(layouts)), info


def _eliminate(name: str, A: Tensor, *others: Tensor, options: tuple[Any, ...] = ()) -> tuple[Tensor, Tensor, Tensor]:
    layouts = _layouts_for(A._layout)
    pivots, info = _new(layouts.pivots), _new_info(layouts)
    return _run(name, copied(A, layouts.factors), pivots, info, *others, options=options), pivots, info


def lu_factor(A: Tensor, pivot: bool = True) -> tuple[Tensor, Tensor, Tensor]:
    """Both factors in one matrix, the row swaps, and the first zero pivot."""
    return _eliminate("getrf", A, options=(pivot,))


def row_order(pivots: Tensor, rows: int) -> Tensor:
    """The original position of each row after the swaps, which must be in range."""
    order = _working_copy(positions(rows, pivots.device).unsqueeze(1), (*pivots.shape[:-1], rows, 1))
    return _run("laswp", order, pivots).squeeze(-1)


def lu_unpack(LU: Tensor, pivots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """P, L and U, stored by rows. The pivots must be in range."""
    (*batch, rows, columns), dtype, device = LU._layout.shape, LU.dtype, LU.device
    sizes = (rows, rows), (rows, min(rows, columns)), (min(rows, columns), columns)
    P, L, U = (_new(packed((*batch, *each), dtype, device)) for each in sizes)
    return _run("lu_unpack", P, L, U, LU, pivots), L, U


def lu_solve(LU: Tensor, pivots: Tensor, B: Tensor) -> Tensor:
    """The pivots must be in range."""
    batch = broadcast_shapes(own := LU._layout.shape[:-2], B._layout.shape[:-2])
    if batch != own:
        LU, pivots = LU.expand(*batch, -1, -1), pivots.expand(*batch, -1)
    return _run("getrs", _working_copy(B, (*batch, *B._layout.shape[-2:])), LU, pivots)


def solve(A: Tensor, B: Tensor) -> tuple[Tensor, Tensor]:
    """The solutions, and each matrix's first zero pivot."""
    if A._layout.shape[:-2] == B._layout.shape[:-2]:
        return (solutions := _working_copy(B)), _eliminate("gesv", A, solutions)[2]
    LU, pivots, info = lu_factor(A)
    return lu_solve(LU, pivots, B), info


def invert(A: Tensor) -> tuple[Tensor, Tensor]:
    return (inverse := _new(_layouts_for(A._layout).factors)), _eliminate("getri", A, inverse)[2]


def determinant_factors(A: Tensor) -> tuple[Tensor]:
    """Values whose product is the determinant. PyTorch too takes the transpose where that is stored by columns."""
    layout = A._layout
    factors = _new(_layouts_for(layout).diagonal)
    _eliminate("getrf_diagonal", A.mT if layout.contiguous and not layout.dtype.is_complex else A, factors)
    return (factors,)


def solve_triangular(A: Tensor, B: Tensor, upper: bool, unit: bool, by_rows: bool = False) -> Tensor:
    """For operands with the same batch dimensions."""
    out = copied(B, packed(B._layout.shape, B.dtype, B.device)) if by_rows else _working_copy(B)
    return _run("trsm", out, A, options=(upper, unit))


def invert_upper(R: Tensor) -> Tensor:
    return _run("trtri", _new(_layouts_for(R._layout).factors), R)


def geqrf(A: Tensor) -> tuple[Tensor, Tensor]:
    """R with the Householder vectors below it, and their factors."""
    layouts = _layouts_for(A._layout)
    return _run("geqrf", copied(A, layouts.factors), taus := _new(layouts.diagonal)), taus


def qr(A: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    layout, layouts = A._layout, _layouts_for(A._layout)
    *batch, rows, columns = layout.shape
    inner = rows if mode == "complete" else min(rows, columns)
    R = _new(by_columns_layout((*batch, inner, columns), layout.dtype, layout.device))
    Q = [] if mode == "r" else [_new(by_columns_layout((*batch, rows, inner), layout.dtype, layout.device))]
    if Q and not columns:
        return _working_copy(identity(A, rows, inner), Q[0]._layout.shape), R
    _run("qr", copied(A, layouts.factors), _new(layouts.diagonal), R, *Q)
    return Q[0] if Q else A.new_empty(0), R


def triangular_system(A: Tensor, B: Tensor) -> tuple[Tensor, Tensor]:
    """R and Q^H B for the reduced QR of tall matrices, without forming Q."""
    layout, batch = A._layout, broadcast_shapes(A._layout.shape[:-2], B._layout.shape[:-2])
    (rows, columns), sides = layout.shape[-2:], B._layout.shape[-1]
    both = _new(by_columns_layout((*batch, rows, columns + sides), layout.dtype, layout.device))
    both[..., :columns], both[..., columns:] = A, B
    R = _new(by_columns_layout((*batch, columns, columns), layout.dtype, layout.device))
    _run("qr", both, _new(_layouts_for(R._layout).diagonal), R)
    return R, both[..., :columns, columns:]
