"""Linear systems, inverses and determinants."""

from __future__ import annotations

import math
from typing import Any

from torchless.core.autograd import graph
from torchless.core.autograd.graph import record, record_jointly
from torchless.core.dispatch.batching import all_samples, over_leading_dims
from torchless.core.dispatch.primitive import primitive
from torchless.core.dispatch.traits import autocast, traits
from torchless.core.forms.registry import OPS, op
from torchless.core.host import on_cpu
from torchless.core.lazy import fusion
from torchless.core.ops.reductions import product_of_others
from torchless.core.primitives import return_types
from torchless.core.primitives.checks import require_same_dtype
from torchless.core.routes import factoring
from torchless.core.routes.linear_algebra import by_columns, of_matrices, raise_on_failure, require_factorable
from torchless.core.tensor import Tensor, devices, empty, memory_formats
from torchless.core.tensor.layout import broadcast_shapes
from torchless.mappings.kernels.common import triangular

_LARGEST_SUBSTITUTION = 64  # on a GPU. Larger systems are halved, so that matrix products do most of the work
_SINGULAR = "The diagonal element {} is zero, the solution could not be completed because the input matrix is singular."


def require_system(name: str, A: Tensor, B: Tensor, left: bool = True) -> None:
    require_factorable(name, A, square=True)
    require_same_dtype(name, A, B)
    if len(sizes := B._layout.shape) < 2 or sizes[-2 if left else -1] != A._layout.shape[-1]:
        raise RuntimeError(
            f"{name}: Incompatible shapes of A and B for the equation {'AX' if left else 'XA'} = B "
            f"({list(A.shape)} and {list(B.shape)})"
        )


def _substitute(out: Tensor, A: Tensor, B: Tensor, upper: bool, unit: bool) -> None:
    size = A.shape[-1]
    if size <= _LARGEST_SUBSTITUTION:
        work = out.numel() * size
        fusion.launch(triangular.substitute, [out], A, B, batch=out.ndim - 2, work=work, upper=upper, unit=unit)
        return
    halves = slice(None, size // 2), slice(size // 2, None)
    first, second = halves[::-1] if upper else halves
    _substitute(out[..., first, :], A[..., first, first], B[..., first, :], upper, unit)
    remainder = B[..., second, :] - A[..., second, first] @ out[..., first, :]
    _substitute(out[..., second, :], A[..., second, second], remainder, upper, unit)


@op("torch.linalg.solve_triangular")
def solve_triangular(
    input: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    require_system("linalg.solve_triangular", input, B, left)
    if not left:
        return _substituted(input.mT, B.mT, not upper, bool(unitriangular), True).mT
    return _substituted(input, B, bool(upper), bool(unitriangular), False)


@primitive(
    spelling=lambda A, B, upper, unit, _: ("linalg_solve_triangular", (A, B), {"upper": upper, "unitriangular": unit}),
    batching=over_leading_dims,
)
def _substituted(A: Tensor, B: Tensor, upper: bool, unitriangular: bool, by_rows: bool) -> Tensor:
    devices.require_same(device := A._layout.device, B._layout.device)
    if A._layout.shape[:-2] != B._layout.shape[:-2]:
        batch = broadcast_shapes(A.shape[:-2], B.shape[:-2])
        A, B = A.expand(*batch, -1, -1), B.expand(*batch, -1, -1)
    if device is devices.CPU:
        return factoring.solve_triangular(A, B, upper, unitriangular, by_rows)
    _substitute(result := empty(B.shape, B.dtype, B.device), A, B, upper, unitriangular)
    return result if by_rows else by_columns(result)


@_substituted.backward
def _record_substitution(result: Tensor, input: Tensor, B: Tensor, upper: bool, unitriangular: bool, _: bool) -> None:
    def to_sides(gradient: Tensor, A: Tensor) -> Tensor:
        return solve_triangular(A.mH, gradient, upper=not upper, unitriangular=unitriangular)

    def to_matrix(gradient: Tensor, A: Tensor, solution: Tensor) -> Tensor:
        whole = -to_sides(gradient, A) @ solution.mH
        return whole.triu(int(unitriangular)) if upper else whole.tril(-int(unitriangular))

    record(result, "LinalgSolveTriangular", (input, to_matrix, input, result), (B, to_sides, input))


@op("triangular_solve")
@autocast(cpu="float32")
def triangular_solve(
    input: Tensor, A: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> Any:
    solution = solve_triangular(A.mT if transpose else A, input, upper=upper != transpose, unitriangular=unitriangular)
    copy = A.expand(*solution.shape[:-2], -1, -1).mT.clone(memory_format=memory_formats.contiguous_format).mT
    return return_types.triangular_solve((solution, copy))


@traits(leaves_gpu=True)
@primitive(batching=over_leading_dims)
def _solved(name: str, A: Tensor, B: Tensor, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    result, info = on_cpu(name, factoring.solve, A, B)
    if check_errors:
        raise_on_failure(name, info, _SINGULAR)
    return result, info


@_solved.backward
def _record_solution(results: Any, name: str, A: Tensor, B: Tensor, check_errors: bool = False) -> None:
    def pull_back(gradient: Tensor, wanted: list[bool], A: Tensor, solution: Tensor) -> Any:
        to_sides = _solved(name, A.mH, gradient)[0]
        return -to_sides @ solution.mH if wanted[0] else None, to_sides

    record_jointly(results[0], "LinalgSolveEx", (A, B), pull_back, A, results[0])


def are_vectors(A: Tensor, B: Tensor) -> bool:
    return len(sizes := B._layout.shape) == 1 or sizes == A._layout.shape[:-1]


@op("torch.linalg.solve_ex")
def solve_ex(A: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False) -> Any:
    vectors = are_vectors(A, B)
    sides = B.unsqueeze(-1) if vectors else B
    require_system("linalg.solve", A, sides, left)
    result, info = _solved("linalg.solve", A if left else A.mT, sides if left else sides.mT, check_errors)
    result = result if left else result.mT
    return return_types.linalg_solve_ex((result.squeeze(-1) if vectors else result, info))


@op("torch.linalg.solve")
@autocast(cpu="float32")
def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    return solve_ex(A, B, left=left, check_errors=True).result


def _record_inverse(results: Any, A: Tensor, **_: Any) -> None:
    record(results[0], "LinalgInvEx", (A, lambda gradient, inverse: -inverse.mH @ gradient @ inverse.mH, results[0]))


@op("torch.linalg.inv_ex")
@traits(leaves_gpu=True)
@autocast(cpu="float32")
@primitive("linalg_inv_ex.default", backward=_record_inverse, batching=of_matrices)
def inv_ex(A: Tensor, *, check_errors: bool = False) -> Any:
    require_factorable("linalg.inv", A, square=True)
    inverse, info = on_cpu("linalg.inv", factoring.invert, A)
    if check_errors:
        raise_on_failure("linalg.inv", info, _SINGULAR)
    return return_types.linalg_inv_ex((inverse, info))


@op("torch.linalg.inv")
@autocast(cpu="float32")
def inv(A: Tensor) -> Tensor:
    return inv_ex(A, check_errors=True).inverse


@op("inverse")
@autocast(cpu="float32")
def legacy_inverse(input: Tensor) -> Tensor:
    return inv(input)


@op("torch.linalg.tensorinv")
@autocast(cpu="float32")
def tensorinv(input: Tensor, ind: int = 2) -> Tensor:
    rows, columns = input.shape[:ind], input.shape[ind:]
    if ind <= 0 or rows.numel() != columns.numel():
        raise RuntimeError(f"linalg.tensorinv: ind={ind} must cut the shape {list(input.shape)} into equal products")
    return inv(input.reshape(rows.numel(), columns.numel())).view(columns + rows)


@op("torch.linalg.tensorsolve")
@autocast(cpu="float32")
def tensorsolve(input: Tensor, other: Tensor, dims: Any = None) -> Tensor:
    A = input if dims is None else input.movedim(tuple(dims), tuple(range(-len(dims), 0)))
    rows, columns = A.shape[: other.ndim], A.shape[other.ndim :]
    if rows.numel() != columns.numel():
        raise RuntimeError(f"linalg.tensorsolve: B's dimensions must cut the shape {list(A.shape)} into equal products")
    return solve(A.reshape(rows.numel(), columns.numel()), other.reshape(-1)).view(columns)


@op("torch.linalg.det")
@traits(leaves_gpu=True)
@primitive(backward=lambda result, A: record(result, "LinalgDet", (A, _det_gradient, A, result)), batching=of_matrices)
def det(A: Tensor) -> Tensor:
    require_factorable("linalg.det", A, square=True)
    return on_cpu("linalg.det", factoring.determinant_factors, A)[0].prod(-1)


def _det_gradient(gradient: Tensor, A: Tensor, result: Tensor) -> Tensor:
    """As in PyTorch, a singular matrix gets zeros, unless its size is 1 or the gradient is itself recorded."""
    inverse, info = inv_ex(A)
    if (graph.differentiating() or A.shape[-1] == 1) and not A.is_meta and all_samples(info).any().item():
        U, S, Vh = OPS["torch.linalg.svd"](A)
        weights = (gradient * (det(U) * det(Vh)).conj()).unsqueeze(-1) * product_of_others(S, S.ndim - 1)
        return (U * weights.unsqueeze(-2)) @ Vh
    return (gradient * result.conj())[..., None, None] * inverse.mH.masked_fill(info[..., None, None] != 0, 0)


@op("torch.linalg.slogdet")
@traits(leaves_gpu=True)
@primitive(batching=of_matrices)
def linalg_slogdet(A: Tensor) -> Any:
    require_factorable("linalg.slogdet", A, square=True)
    (factors,) = on_cpu("linalg.slogdet", factoring.determinant_factors, A)
    return return_types.linalg_slogdet((factors.sgn().prod(-1), factors.abs().log().sum(-1)))


@linalg_slogdet.backward
def _record_slogdet(results: Any, A: Tensor) -> None:
    def from_size(gradient: Tensor, A: Tensor) -> Tensor:
        return gradient[..., None, None] * inv_ex(A).inverse.mH

    def from_sign(gradient: Tensor, A: Tensor, sign: Tensor) -> Tensor:
        turn = gradient * sign.conj()
        return from_size(turn - turn.real, A)

    record(results.sign, "LinalgSlogdet", (A, from_sign, A, results.sign))
    record(results.logabsdet, "LinalgSlogdet", (A, from_size, A))


@op("det")
def legacy_det(input: Tensor) -> Tensor:
    return det(input)


@op("slogdet")
def slogdet(input: Tensor) -> Any:
    return return_types.slogdet(linalg_slogdet(input))


@op("logdet")
def logdet(input: Tensor) -> Tensor:
    sign, size = linalg_slogdet(input)
    return sign.log() + size if input.dtype.is_complex else size.masked_fill(sign == -1, math.nan)
