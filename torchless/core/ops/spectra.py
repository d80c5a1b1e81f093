"""Singular values and eigenvalues, and what follows from them: ranks, pseudo-inverses and least squares."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from torchless.core.autograd.graph import differentiated, record
from torchless.core.dispatch.batching import all_samples
from torchless.core.dispatch.primitive import primitive
from torchless.core.dispatch.traits import autocast, traits
from torchless.core.forms.registry import op
from torchless.core.ops.distances import matrix_norm, vector_norm
from torchless.core.ops.solving import are_vectors, inv_ex, solve
from torchless.core.primitives import return_types
from torchless.core.primitives.checks import require_same_dtype
from torchless.core.routes import factoring, lapack
from torchless.core.routes.linear_algebra import (
    LinAlgError,
    are_plain,
    by_columns,
    by_lapack,
    of_matrices,
    on_diagonal,
    record_factors,
    require_factorable,
)
from torchless.core.tensor import Tensor, devices, dtypes

_SMALLEST_OBLONG = 4096  # values. LAPACK's own QR starts threads for not many more


def _gaps(values: Tensor) -> Tensor:
    """The column's value minus the row's, and 1 on the diagonal."""
    size = values.shape[-1]
    return (values.unsqueeze(-2) - values.unsqueeze(-1)).masked_fill(on_diagonal(values, size, size), 1)


def _off_diagonal(square: Tensor) -> Tensor:
    return square.masked_fill(on_diagonal(square, *square.shape[-2:]), 0)


def _require_driver(name: str, A: Tensor, driver: str | None) -> None:
    """Drivers choose among cuSOLVER's ways to the same result."""
    if driver is not None and (A.device is devices.CPU or driver not in ("gesvd", "gesvdj", "gesvda")):
        raise RuntimeError(f"{name}: `driver=` is only supported on CUDA inputs, as gesvd, gesvdj or gesvda")


def _finite_svd(matrices: np.ndarray, **options: Any) -> Any:
    if not np.isfinite(matrices).all():  # LAPACK may never return from an infinity
        raise LinAlgError("linalg.svd: The algorithm failed to converge because the input contained non-finite values.")
    return lapack.svd(matrices, **options)


def _is_oblong(A: Tensor) -> bool:
    """Whether to decompose QR's triangle instead. From this ratio on LAPACK does so too, so the signs are the same."""
    short, long = sorted(A._layout.shape[-2:])
    return A.is_cpu and 6 * long >= 11 * short and short * long >= _SMALLEST_OBLONG


def _svd_factors(A: Tensor, full: bool) -> tuple[Tensor, ...]:
    *batch, rows, columns = A._layout.shape
    if not full and _is_oblong(A):
        Q, R = factoring.qr(A if rows > columns else A.mH.resolve_conj())
        U, S, Vh = _svd_factors(R if rows > columns else R.mH, False)
        return ((U.mT @ Q.mT).mT.detach(), S, Vh) if rows > columns else (U, S, by_columns(Vh @ Q.mH))
    size, dtype = min(rows, columns), A.dtype
    left, right = (rows, columns) if full else (size, size)
    results = ((*batch, rows, left), dtype), ((*batch, size), dtype.to_real()), ((*batch, right, columns), dtype)
    return by_lapack("linalg.svd", functools.partial(_finite_svd, full=full), [A], *results)


@op("torch.linalg.svd")
@traits(leaves_gpu=True)
@autocast(cpu="float32")
@primitive(spelling=lambda A, full=True, **named: ("_linalg_svd", (A, full), named), batching=of_matrices)
def linalg_svd(A: Tensor, full_matrices: bool = True, *, driver: str | None = None) -> Any:
    require_factorable("linalg.svd", A)
    _require_driver("linalg.svd", A, driver)
    return return_types.linalg_svd(_svd_factors(A, full_matrices))


@linalg_svd.backward
def _record_svd(factors: Any, A: Tensor, *_: Any, **__: Any) -> None:
    size = min(A.shape[-2:])
    rules = (
        lambda gradient, U, S, Vh: _from_vectors(gradient[..., :size], U[..., :size], S, Vh[..., :size, :]),
        lambda gradient, U, S, Vh: (U[..., :size] * gradient.unsqueeze(-2)) @ Vh[..., :size, :],
        lambda gradient, U, S, Vh: _from_vectors(gradient.mH[..., :size], Vh.mH[..., :size], S, U.mH[..., :size, :]).mH,
    )
    record_factors("LinalgSvd", A, factors, lambda A: linalg_svd(A, False), *rules)


def _from_vectors(gradient: Tensor, U: Tensor, S: Tensor, Vh: Tensor) -> Tensor:
    """The gradient of a matrix from that of its left singular vectors."""
    within, scales = U.mH @ gradient, S.unsqueeze(-2)
    skew = within - within.mH
    turn = _off_diagonal(skew) * scales / _gaps(S * S)
    if U.dtype.is_complex:  # the two sets of vectors share the change of phase
        turn = turn + (skew - _off_diagonal(skew)) / (4 * scales)
    change = U @ turn
    return (change + (gradient - U @ within) / scales if U.shape[-2] > U.shape[-1] else change) @ Vh


@op("torch.linalg.svdvals")
@traits(leaves_gpu=True)
@autocast(cpu="float32")
def svdvals(A: Tensor, *, driver: str | None = None) -> Tensor:
    require_factorable("linalg.svdvals", A)
    _require_driver("linalg.svdvals", A, driver)
    if differentiated(A):
        return linalg_svd(A, False).S
    if _is_oblong(A) and are_plain(A):
        A = factoring.qr(A if A.shape[-2] > A.shape[-1] else A.mT, "r")[1]
    result = (*A.shape[:-2], min(A.shape[-2:])), A.dtype.to_real()
    return by_lapack("linalg.svdvals", functools.partial(_finite_svd, vectors=False), [A], result)[0]


@op("svd")
@autocast(cpu="float32")
def svd(input: Tensor, some: bool = True, compute_uv: bool = True) -> Any:
    if compute_uv:
        U, S, Vh = linalg_svd(input, not some)
        return return_types.svd((U, S, Vh.mH))
    values, (*batch, rows, columns) = svdvals(input), input.shape
    return return_types.svd((input.new_zeros(*batch, rows, rows), values, input.new_zeros(*batch, columns, columns)))


def _triangle(name: str, A: Tensor, UPLO: str) -> Any:
    require_factorable(name, A, square=True)
    if UPLO.upper() not in ("L", "U"):
        raise RuntimeError(f"Expected UPLO argument to be 'L' or 'U', but got {UPLO}")
    return UPLO.upper()


@op("torch.linalg.eigh")
@traits(leaves_gpu=True)
@autocast(cpu="float32")
@primitive(spelling=lambda *args: ("_linalg_eigh", args, {}), batching=of_matrices)
def eigh(input: Tensor, UPLO: str = "L") -> Any:
    routine = functools.partial(lapack.eigh, UPLO=_triangle("linalg.eigh", input, UPLO))
    results = (input.shape[:-1], input.dtype.to_real()), (input.shape, input.dtype)
    return return_types.linalg_eigh(by_lapack("linalg.eigh", routine, [input], *results))


@eigh.backward
def _record_eigh(factors: Any, input: Tensor, UPLO: str = "L") -> None:
    def from_vectors(gradient: Tensor, values: Tensor, V: Tensor) -> Tensor:
        within = V.mH @ gradient
        return V @ (_off_diagonal(within - within.mH) / (2 * _gaps(values))) @ V.mH

    rules = (lambda gradient, values, V: (V * gradient.unsqueeze(-2)) @ V.mH), from_vectors
    record_factors("LinalgEigh", input, factors, lambda A: eigh(A, UPLO), *rules)


@op("torch.linalg.eigvalsh")
@traits(leaves_gpu=True)
@autocast(cpu="float32")
def eigvalsh(input: Tensor, UPLO: str = "L") -> Tensor:
    if differentiated(input):
        return eigh(input, UPLO).eigenvalues
    routine = functools.partial(lapack.eigh, vectors=False, UPLO=_triangle("linalg.eigvalsh", input, UPLO))
    return by_lapack("linalg.eigvalsh", routine, [input], (input.shape[:-1], input.dtype.to_real()))[0]


@op("torch.linalg.eig")
@traits(leaves_gpu=True)
@autocast(cpu="float32")
@primitive("linalg_eig.default", batching=of_matrices)
def eig(input: Tensor) -> Any:
    require_factorable("linalg.eig", input, square=True)
    dtype = input.dtype.to_complex()
    factors = by_lapack("linalg.eig", np.linalg.eig, [input], (input.shape[:-1], dtype), (input.shape, dtype))
    return return_types.linalg_eig(factors)


@eig.backward
def _record_eig(factors: Any, input: Tensor) -> None:
    def from_vectors(gradient: Tensor, values: Tensor, V: Tensor) -> Tensor:
        within = V.mH @ gradient
        within = within - V.mH @ (V * within.diagonal(0, -2, -1).real.unsqueeze(-2))  # the vectors keep their length
        return solve(V.mH, (_off_diagonal(within) / _gaps(values).conj()) @ V.mH)

    rules = (lambda gradient, values, V: solve(V.mH, gradient.unsqueeze(-1) * V.mH)), from_vectors
    record_factors("LinalgEig", input, factors, eig, *rules)


@op("torch.linalg.eigvals")
@autocast(cpu="float32")
def eigvals(input: Tensor) -> Tensor:
    return eig(input).eigenvalues


def _significant(values: Tensor, A: Tensor, atol: Any, rtol: Any) -> Tensor:
    """Which singular values of A count as other than zero."""

    def for_each(tolerance: Any) -> Tensor:
        tolerance = tolerance if isinstance(tolerance, Tensor) else values.new_full((), tolerance)
        if tolerance.dtype.is_complex:
            raise RuntimeError("atol and rtol tensors of complex type are not supported")
        return tolerance.to(values.device).unsqueeze(-1)

    absolute = for_each(0 if atol is None else atol)
    default = float(np.finfo(values.dtype._numpy).eps) * max(A.shape[-2:])
    relative = (absolute <= 0) * default if rtol is None else for_each(rtol)
    largest = values.amax(-1, True) if values.shape[-1] else values
    return values > absolute.maximum(relative * largest)


@op("torch.linalg.matrix_rank")
@autocast(cpu="float32")
def matrix_rank(
    input: Tensor, tol: Any = None, hermitian: bool = False, *, atol: Any = None, rtol: Any = None
) -> Tensor:
    values = eigvalsh(input.detach()).abs() if hermitian else svdvals(input.detach())
    return _significant(values, input, *((atol, rtol) if tol is None else (tol, 0))).sum(-1)


@op("torch.linalg.pinv")
def pinv(input: Tensor, rcond: Any = None, hermitian: bool = False, *, atol: Any = None, rtol: Any = None) -> Tensor:
    return _pseudo_inverse(input, hermitian, atol, rtol if rcond is None else rcond)


@primitive(backward=lambda result, A, *_: record(result, "LinalgPinv", (A, _pinv_gradient, A, result)))
def _pseudo_inverse(A: Tensor, hermitian: bool, atol: Any, rtol: Any) -> Tensor:
    if hermitian:
        values, U = eigh(A)
        V = U
    else:
        U, values, V = svd(A)
    return (V * values.reciprocal().where(_significant(values.abs(), A, atol, rtol), 0).unsqueeze(-2)) @ U.mH


def _pinv_gradient(gradient: Tensor, A: Tensor, inverse: Tensor) -> Tensor:
    left, right = gradient.mH @ inverse @ inverse.mH, inverse.mH @ inverse @ gradient.mH
    return left - A @ (inverse @ left) + right - right @ inverse @ A - inverse.mH @ gradient @ inverse.mH


@op("pinverse")
@autocast(cpu="float32")
def pinverse(input: Tensor, rcond: float = 1e-15) -> Tensor:
    return pinv(input, rcond)


def _fitted_by_qr(A: Tensor, B: Tensor, cutoff: float) -> Tensor | None:
    """The least-squares solutions, if every matrix is tall and well clear of losing a singular value to the cutoff."""
    rows, columns = A._layout.shape[-2:]
    if rows < columns or not A._layout.numel or not are_plain(A, B):
        return None
    R, projected = factoring.triangular_system(A, B)
    limit = 1 / (2 * max(cutoff, float(np.finfo(A.dtype._numpy).eps) * columns))  # of the condition number
    # The Frobenius norms overstate it, and cost far less than the singular values.
    if not (vector_norm(R, 2, (-2, -1)) * vector_norm(factoring.invert_upper(R), 2, (-2, -1)) < limit).all():
        values = svdvals(R)
        if not (values[..., 0] / limit < values[..., -1]).all():
            return None
    return factoring.solve_triangular(R, projected, True, False)


@op("torch.linalg.lstsq")
@autocast(cpu="float32")
def lstsq(input: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None) -> Any:
    """The driver only decides which results are filled in."""
    require_factorable("linalg.lstsq", input)
    require_same_dtype("linalg.lstsq", input, b)
    driver = (driver or ("gelsy" if input.device is devices.CPU else "gels")).lower()
    if driver not in ("gels", "gelsy", "gelsd", "gelss"):
        raise RuntimeError("linalg.lstsq: the drivers are gels, gelsy, gelsd and gelss")
    vectors, (rows, columns) = are_vectors(input, b), input.shape[-2:]
    sides = b.unsqueeze(-1) if vectors else b
    if input.ndim - b.ndim not in (0, 1) or sides.shape[-2] != rows:
        raise RuntimeError(f"linalg.lstsq: incompatible shapes of A and B ({list(input.shape)} and {list(b.shape)})")
    if driver == "gels" and input.is_cpu and input.numel():
        is_used = (input != 0).any(-2 if rows >= columns else -1)
        if all_samples(is_used.any(-1) & ~is_used.all(-1)).any():
            raise LinAlgError("linalg.lstsq: the driver gels needs a matrix of full rank. Use gelsd instead.")
    cutoff, precise = 0 if driver == "gels" else rcond, dtypes.promote_types(input.dtype, dtypes.float64)
    if cutoff is None:
        cutoff = float(np.finfo(input.dtype._numpy).eps) * max(rows, columns)
    solution = _fitted_by_qr(input, sides, cutoff)
    needs_values = solution is None or driver in ("gelsd", "gelss")
    values = svdvals(input.detach()) if needs_values else input.new_empty(0, dtype=input.dtype.to_real())
    if solution is None:
        # A pseudo-inverse applied in single precision would lose the digits that LAPACK's solvers keep.
        wide = precise if input.device is devices.CPU else input.dtype
        solution = by_columns((pinv(input.to(wide), cutoff) @ sides.to(wide)).to(input.dtype))
        rank = _significant(values, input, 0, cutoff).sum(-1)
    else:
        rank = input.new_full(input.shape[:-2], columns, dtype=dtypes.int64)
    has_residuals = (
        rows > columns and driver != "gelsy" and (input.is_meta or all_samples(rank == columns).all().item())
    )
    residuals = (input @ solution - sides).abs().square().sum(-2) if has_residuals else values.new_empty(0)
    rank = rank.new_empty(0) if driver == "gels" else rank
    values = values if driver in ("gelsd", "gelss") else values.new_empty(0)
    return return_types.linalg_lstsq((solution.squeeze(-1) if vectors else solution, residuals, rank, values))


@op("torch.linalg.cond")
@autocast(cpu="float32")
def cond(input: Tensor, p: Any = None) -> Tensor:
    require_factorable("linalg.cond", input, square=p not in (None, 2, -2))
    if p not in (None, 2, -2):
        inverse, info = inv_ex(input)
        result = matrix_norm(input, p) * matrix_norm(inverse.masked_fill(info[..., None, None] != 0, 0), p)
        return result.masked_fill(((result == 0) | result.isnan()) & bool(input.numel()), math.inf)
    values = svdvals(input)
    if not values.shape[-1]:
        return values.sum(-1)
    return values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
