"""The Cholesky, LU, LDL and QR factorisations, and the solvers that take their factors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torchless.core.autograd.graph import record
from torchless.core.dispatch.batching import over_leading_dims
from torchless.core.dispatch.primitive import primitive
from torchless.core.dispatch.traits import autocast, traits
from torchless.core.forms.registry import OPS, op
from torchless.core.host import on_cpu
from torchless.core.lazy.generating import positions
from torchless.core.ops.solving import require_system, solve_triangular
from torchless.core.primitives import return_types
from torchless.core.primitives.checks import forbid, require_same_dtype
from torchless.core.routes import factoring, lapack
from torchless.core.routes.linear_algebra import (
    are_plain,
    by_columns,
    by_lapack,
    identity,
    of_matrices,
    on_diagonal,
    raise_on_failure,
    record_factors,
    require_factorable,
    require_matrices,
)
from torchless.core.tensor import Tensor, devices, dtypes
from torchless.core.tensor.layout import broadcast_shapes

_FACTORED = dtypes.float32, dtypes.float64, dtypes.complex64, dtypes.complex128
_NOT_DEFINITE = (
    "The factorization could not be completed because the input is not positive-definite "
    "(the leading minor of order {} is not positive-definite)."
)


def _half_diagonal(square: Tensor) -> Tensor:
    return (square / 2).where(on_diagonal(square, *square.shape[-2:]), square)


@op("torch.linalg.cholesky_ex")
@autocast(cpu="float32")
def cholesky_ex(input: Tensor, *, upper: bool = False, check_errors: bool = False) -> Any:
    require_factorable("linalg.cholesky", input, square=True)
    L, info = _lower_factor(input.mH if upper else input, is_mirrored=upper)
    if check_errors:
        raise_on_failure("linalg.cholesky", info, _NOT_DEFINITE)
    return return_types.linalg_cholesky_ex((by_columns(L.mH) if upper else L, info))


def _cholesky_tangent(
    call: Any, tangent_of: Any, results: tuple[Tensor, ...], A: Tensor, is_mirrored: bool
) -> list[Tensor]:
    L, tangent = results[0], tangent_of(A).mH if is_mirrored else tangent_of(A)  # PyTorch takes it as it was given
    inner = solve_triangular(L.mH, solve_triangular(L, tangent, upper=False), upper=True, left=False)
    return [L @ (inner.tril() - inner.diagonal(0, -2, -1).diag_embed() / 2)]


@traits(leaves_gpu=True)
@primitive(
    backward=lambda results, A, **_: record(results[0], "LinalgCholeskyEx", (A, _cholesky_gradient, results[0])),
    forward=_cholesky_tangent,
    spelling=lambda A, is_mirrored: ("linalg_cholesky_ex", (A,), {}),
    batching=of_matrices,
)
def _lower_factor(A: Tensor, *, is_mirrored: bool) -> tuple[Tensor, ...]:
    return on_cpu("linalg.cholesky", factoring.cholesky, A)


def _cholesky_gradient(gradient: Tensor, L: Tensor) -> Tensor:
    lower = (L.mH @ gradient).tril()
    middle = (lower + lower.tril(-1).mH) / 2
    return solve_triangular(L, solve_triangular(L.mH, middle, upper=True), upper=False, left=False)


@op("torch.linalg.cholesky", "cholesky")
@autocast(cpu="float32")
def cholesky(input: Tensor, upper: bool = False) -> Tensor:
    return cholesky_ex(input, upper=upper, check_errors=True).L


@op("cholesky_solve")
@autocast(cpu="float32")
def cholesky_solve(input: Tensor, input2: Tensor, upper: bool = False) -> Tensor:
    require_system("cholesky_solve", input2, input)
    return _solved_by_factor(input, input2.mH if upper else input2)


@primitive(spelling=lambda B, L: ("cholesky_solve", (B, L), {}), batching=over_leading_dims)
def _solved_by_factor(B: Tensor, L: Tensor) -> Tensor:
    return by_columns(solve_triangular(L.mH, solve_triangular(L, B, upper=False), upper=True))


@_solved_by_factor.backward
def _record_cholesky_solve(result: Tensor, input: Tensor, L: Tensor) -> None:
    def to_factor(gradient: Tensor, L: Tensor, solution: Tensor) -> Tensor:
        """As in PyTorch, the other triangle gets a gradient too."""
        to_sides = cholesky_solve(gradient, L)
        if 3 * solution.shape[-1] < L.shape[-1]:  # the same products, in the order that needs fewer multiplications
            cat = OPS["torch.cat"]
            return -cat([to_sides, solution], -1) @ (cat([solution, to_sides], -1).mH @ L)
        half = to_sides @ solution.mH
        return -(half + half.mH) @ L

    record(result, "CholeskySolve", (input, cholesky_solve, L), (L, to_factor, L, result))


@op("cholesky_inverse")
@autocast(cpu="float32")
def cholesky_inverse(input: Tensor, upper: bool = False) -> Tensor:
    require_factorable("cholesky_inverse", input, square=True)
    zeros = (input.diagonal(0, -2, -1) == 0).any(-1)
    raise_on_failure("cholesky_inverse", zeros, "A diagonal element is zero, so the input matrix is singular.")
    return cholesky_solve(identity(input, *input.shape[-2:]), input, upper)


@op("torch.linalg.lu_factor_ex")
@traits(leaves_gpu=True)
@primitive(
    "linalg_lu_factor_ex.default",
    backward=lambda results, A, **_: record(results[0], "LinalgLuFactorEx", (A, _lu_gradient, *results[:2])),
    batching=of_matrices,
)
def lu_factor_ex(A: Tensor, *, pivot: bool = True, check_errors: bool = False) -> Any:
    require_factorable("linalg.lu_factor", A)
    if not pivot and A.device is devices.CPU:
        raise RuntimeError("linalg.lu_factor: on the CPU, pivot must be True")
    LU, pivots, info = on_cpu("linalg.lu_factor", factoring.lu_factor, A, bool(pivot))
    if check_errors:
        raise_on_failure("linalg.lu_factor", info, "U[{0},{0}] is zero and using it on lu_solve would divide by zero.")
    return return_types.linalg_lu_factor_ex((LU, pivots, info))


def _lu_gradient(gradient: Tensor, LU: Tensor, pivots: Tensor) -> Tensor:
    """A matrix that is not square has a square part, and a rest that was solved against one factor of it."""
    (P, L, U), size = lu_unpack(LU, pivots), min(LU.shape[-2:])
    L1, U1, corner = L[..., :size, :], U[..., :size], gradient[..., :size, :size]
    beside = solve_triangular(L1.mH, gradient[..., :size, size:], upper=True, unitriangular=True)
    below = solve_triangular(U1.mH, gradient[..., size:, :size], upper=False, left=False)
    to_lower, to_upper = corner - beside @ U[..., size:].mH, corner - L[..., size:, :].mH @ below
    middle = (L1.mH @ to_lower.tril(-1)).tril(-1) + (to_upper.triu() @ U1.mH).triu()
    middle = solve_triangular(L1.mH, middle, upper=True, unitriangular=True)
    square = solve_triangular(U1.mH, middle, upper=False, left=False)
    return P @ (OPS["torch.cat"]([square, below], -2) if below.shape[-2] else OPS["torch.cat"]([square, beside], -1))


@op("torch.linalg.lu_factor")
def lu_factor(A: Tensor, *, pivot: bool = True) -> Any:
    return return_types.linalg_lu_factor(lu_factor_ex(A, pivot=pivot, check_errors=True)[:2])


@op("lu")
def packed_lu(A: Tensor, pivot: bool = True, get_infos: bool = False) -> tuple[Tensor, ...]:
    return tuple(lu_factor_ex(A, pivot=pivot)[: 3 if get_infos else 2])


def _require_pivots_of(LU: Tensor, pivots: Tensor) -> None:
    shape = LU._layout.shape
    if pivots.dtype is not dtypes.int32 or pivots._layout.shape != (*shape[:-2], min(shape[-2:])):
        raise RuntimeError("pivots must be the torch.int32 tensor that torch.linalg.lu_factor returned with LU")


def _in_range(pivots: Tensor, rows: int) -> Tensor:
    if not pivots.is_meta:
        message = f"pivots must be between 1 and the number of rows, {rows}"
        forbid(pivots.clamp(1, rows) != pivots, RuntimeError, message)
    return pivots


@traits(leaves_gpu=True)
@primitive(batching=over_leading_dims)
def _row_order(pivots: Tensor, rows: int) -> Tensor:
    return on_cpu("lu_unpack", lambda pivots: (factoring.row_order(_in_range(pivots, rows), rows),), pivots)[0]


def _permutation(LU: Tensor, pivots: Tensor) -> Tensor:
    _require_pivots_of(LU, pivots)
    rows = LU.shape[-2]
    return (positions(rows, LU.device).unsqueeze(1) == _row_order(pivots, rows).unsqueeze(-2)).to(LU.dtype)


@op("torch.lu_unpack")
def lu_unpack(LU_data: Tensor, LU_pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True) -> Any:
    require_matrices("lu_unpack", LU_data)
    is_small = LU_data._layout.numel <= 1 << 14  # beyond that, the ops below are faster than its kernels
    if is_small and unpack_data and unpack_pivots and LU_data.dtype in _FACTORED and are_plain(LU_data, LU_pivots):
        _require_pivots_of(LU_data, LU_pivots)
        return return_types.lu_unpack(factoring.lu_unpack(LU_data, _in_range(LU_pivots, LU_data.shape[-2])))
    P = _permutation(LU_data, LU_pivots) if unpack_pivots else LU_data.new_empty(0)
    if not unpack_data:
        return return_types.lu_unpack((P, LU_data.new_empty(0), LU_data.new_empty(0)))
    size = min(LU_data.shape[-2:])
    return return_types.lu_unpack((P, _unit_lower(LU_data[..., :size]), LU_data[..., :size, :].triu()))


def _unit_lower(packed: Tensor) -> Tensor:
    return packed.tril(-1) + identity(packed, *packed.shape[-2:])


@op("torch.linalg.lu")
def lu(A: Tensor, *, pivot: bool = True) -> Any:
    LU, pivots, _ = lu_factor_ex(A, pivot=pivot)
    return return_types.linalg_lu(lu_unpack(LU, pivots, unpack_pivots=pivot))


@op("torch.linalg.lu_solve")
def linalg_lu_solve(LU: Tensor, pivots: Tensor, B: Tensor, *, left: bool = True, adjoint: bool = False) -> Tensor:
    require_system("linalg.lu_solve", LU, B, left)
    if not left:
        return linalg_lu_solve(LU, pivots, B.mH, adjoint=not adjoint).mH.resolve_conj()
    _require_pivots_of(LU, pivots)
    if not adjoint and are_plain(LU, pivots, B):
        return factoring.lu_solve(LU, _in_range(pivots, LU.shape[-2]), B)
    shape = (*broadcast_shapes(LU.shape[:-2], B.shape[:-2]), *B.shape[-2:])
    order = _row_order(pivots, LU.shape[-2]).unsqueeze(-1)
    if adjoint:
        swapped = solve_triangular(LU.mH, solve_triangular(LU.mH, B, upper=False), upper=True, unitriangular=True)
        return by_columns(swapped.gather(-2, order.argsort(-2).expand(shape)))
    swapped = B.expand(shape).gather(-2, order.expand(shape))
    return solve_triangular(LU, solve_triangular(LU, swapped, upper=False, unitriangular=True), upper=True)


@op("lu_solve")
def lu_solve(input: Tensor, LU_data: Tensor, LU_pivots: Tensor) -> Tensor:
    return linalg_lu_solve(LU_data, LU_pivots, input)


@traits(leaves_gpu=True)
@primitive()
def _without_derivative(name: str, compute: Callable[..., tuple[Tensor, ...]], *inputs: Tensor) -> tuple[Tensor, ...]:
    return compute(*inputs)


def _by_numpy(name: str, routine: Any, results: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
    return _without_derivative(name, lambda *plain: by_lapack(name, routine, plain, *results), *inputs)


@_without_derivative.backward
def _record_refusal(found: Any, name: str, compute: Any, *inputs: Tensor) -> None:
    def refuse(gradient: Tensor) -> Tensor:
        """PyTorch has none either."""
        raise NotImplementedError(f"the derivative for '{name}' is not implemented.")

    for result in found:
        record(result, "NotImplemented", *[(tensor, refuse) for tensor in inputs])


@op("torch.linalg.ldl_factor_ex")
def ldl_factor_ex(input: Tensor, *, hermitian: bool = False, check_errors: bool = False) -> Any:
    require_factorable("linalg.ldl_factor", input, square=True)
    results = (input.shape, input.dtype), (input.shape[:-1], dtypes.int32), (input.shape[:-2], dtypes.int32)
    routine = functools.partial(lapack.ldl_factor, hermitian=hermitian)
    LD, pivots, info = _by_numpy("linalg.ldl_factor", routine, results, input)
    if check_errors:
        raise_on_failure("linalg.ldl_factor", info, "D[{0},{0}] is zero, so the input matrix is singular.")
    return return_types.linalg_ldl_factor_ex((LD, pivots, info))


@op("torch.linalg.ldl_factor")
def ldl_factor(input: Tensor, *, hermitian: bool = False) -> Any:
    return return_types.linalg_ldl_factor(ldl_factor_ex(input, hermitian=hermitian, check_errors=True)[:2])


@op("torch.linalg.ldl_solve")
def ldl_solve(LD: Tensor, pivots: Tensor, B: Tensor, *, hermitian: bool = False) -> Tensor:
    require_system("linalg.ldl_solve", LD, B)
    if pivots.dtype._kind != "i" or pivots.shape != LD.shape[:-1]:
        raise RuntimeError("linalg.ldl_solve: pivots must be the tensor that torch.linalg.ldl_factor returned with LD")
    batch = broadcast_shapes(LD.shape[:-2], B.shape[:-2])
    inputs = [LD.expand(*batch, -1, -1), pivots.expand(*batch, -1), B.expand(*batch, -1, -1)]
    routine = functools.partial(lapack.ldl_solve, hermitian=hermitian)
    return _by_numpy("linalg.ldl_solve", routine, [(inputs[2].shape, B.dtype)], *inputs)[0]


@op("torch.linalg.qr")
@traits(leaves_gpu=True)
@autocast(cpu="float32")
@primitive(
    "linalg_qr.default",
    batching=lambda call, batch, A, mode="reduced": (
        NotImplemented if mode == "r" else of_matrices(call, batch, A, mode)
    ),
)
def linalg_qr(A: Tensor, mode: str = "reduced") -> Any:
    require_factorable("linalg.qr", A)
    if mode not in ("reduced", "complete", "r"):
        raise RuntimeError(f"qr received unrecognized mode '{mode}' but expected one of 'reduced', 'r', or 'complete'")
    return return_types.linalg_qr(on_cpu("linalg.qr", factoring.qr, A, mode))


@linalg_qr.backward
def _record_qr(factors: Any, A: Tensor, mode: str = "reduced") -> None:
    def pull_back(to_Q: Tensor, to_R: Tensor, Q: Tensor, R: Tensor) -> Tensor:
        if mode == "r" or R.shape[-2] > R.shape[-1]:
            raise RuntimeError(f"linalg.qr with mode='{mode}' is not differentiable here. Use mode='reduced'.")
        # Q is that of the leading columns alone; any others only add `Q.mH @ A` to R.
        size = R.shape[-2]
        to_rest = Q @ to_R[..., size:]
        to_Q = to_Q + Q @ R[..., size:] @ to_R[..., size:].mH
        upper = _half_diagonal((to_R[..., :size] @ R[..., :size].mH - Q.mH @ to_Q).triu())
        leading = solve_triangular(R[..., :size].mH, to_Q + Q @ (upper + upper.mH), upper=False, left=False)
        return OPS["torch.cat"]([leading, to_rest], -1)

    rules = (
        lambda gradient, Q, R: pull_back(gradient, R.new_zeros(R.shape), Q, R),
        lambda gradient, Q, R: pull_back(Q.new_zeros(Q.shape), gradient, Q, R),
    )
    record_factors("LinalgQr", A, factors, lambda A: linalg_qr(A, mode), *rules)


@op("qr")
@autocast(cpu="float32")
def qr(input: Tensor, some: bool = True) -> Any:
    return return_types.qr(linalg_qr(input, "reduced" if some else "complete"))


@op("geqrf")
@autocast(cpu="float32")
def geqrf(input: Tensor) -> Any:
    require_factorable("geqrf", input)
    return return_types.geqrf(_without_derivative("geqrf", functools.partial(on_cpu, "geqrf", factoring.geqrf), input))


def _reflected(name: str, packed: Tensor, tau: Tensor, other: Tensor, adjoint: bool = False) -> Tensor:
    """The product of Householder reflections, which is `I - V T V^H` for a triangular T, times `other`."""
    require_same_dtype(name, packed, tau, other)
    if tau.shape[:-1] != packed.shape[:-2] or tau.ndim != packed.ndim - 1 or tau.shape[-1] > min(packed.shape[-2:]):
        raise RuntimeError(
            f"{name}: tau of shape {list(tau.shape)} does not fit an input of shape {list(packed.shape)}"
        )
    V = _unit_lower(packed[..., : tau.shape[-1]])
    T = solve_triangular(tau.unsqueeze(-1) * (V.mH @ V), tau.diag_embed(), upper=True, unitriangular=True)
    return other - V @ ((T.mH if adjoint else T) @ (V.mH @ other))


@op("torch.linalg.householder_product", "orgqr")
@autocast(cpu="float32")
def householder_product(input: Tensor, tau: Tensor) -> Tensor:
    require_factorable("linalg.householder_product", input)
    if input.shape[-2] < input.shape[-1]:
        raise RuntimeError("linalg.householder_product: input.shape[-2] must be at least input.shape[-1]")
    return by_columns(_reflected("linalg.householder_product", input, tau, identity(input, *input.shape[-2:])))


@op("ormqr")
@autocast(cpu="float32")
def ormqr(input: Tensor, input2: Tensor, input3: Tensor, left: bool = True, transpose: bool = False) -> Tensor:
    require_factorable("ormqr", input)
    require_matrices("ormqr", input3)
    if input3.shape[:-2] != input.shape[:-2] or input3.shape[-2 if left else -1] != input.shape[-2]:
        raise RuntimeError(
            f"ormqr: other of shape {list(input3.shape)} does not fit input of shape {list(input.shape)}"
        )
    if left:
        return by_columns(_reflected("ormqr", input, input2, input3, transpose))
    return by_columns(_reflected("ormqr", input, input2, input3.mH, not transpose).mH)
