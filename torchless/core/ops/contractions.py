"""Products of vectors, matrices and tensors, composed of the matrix product."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from torchless.core.dispatch.traits import autocast
from torchless.core.forms.registry import op
from torchless.core.primitives.checks import require_same_dtype
from torchless.core.tensor import Tensor, dtypes
from torchless.core.tensor.layout import wrap_dim, wrap_dims


def _require_ranks(name: str, *expected: tuple[Tensor, int]) -> None:
    for operand, needed in expected:
        if len(operand._layout.shape) != needed:
            wanted = " and ".join(f"{rank}D" for _, rank in expected)
            given = " and ".join(f"{tensor.ndim}D" for tensor, _ in expected)
            raise RuntimeError(f"{name}: {wanted} tensors expected, but got {given} tensors")


@op("dot")
@autocast(gpu="widest")
def dot(input: Tensor, tensor: Tensor) -> Tensor:
    _require_ranks("dot", (input, 1), (tensor, 1))
    return input.matmul(tensor)


@op("vdot")
@autocast(gpu="widest")
def vdot(input: Tensor, other: Tensor) -> Tensor:
    return dot(input.conj(), other)


@op("torch.linalg.vecdot")
@autocast("narrow")
def vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    if x.dtype._kind in "bi":
        raise RuntimeError(f"linalg.vecdot: Expected a floating point or complex tensor as input. Got {x.dtype._label}")
    require_same_dtype("linalg.vecdot", x, y)
    return (x.conj() * y).sum(dim)


@op("mv")
@autocast(gpu="narrow")
def mv(input: Tensor, vec: Tensor) -> Tensor:
    _require_ranks("mv", (input, 2), (vec, 1))
    return input.matmul(vec)


@op("outer", "ger")
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    _require_ranks("outer", (input, 1), (vec2, 1))
    return input.unsqueeze(1) * vec2


@op("addmv", "addmv_", "torch.addmv_")
@autocast(gpu="narrow")
def addmv(input: Tensor, mat: Tensor, vec: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    _require_ranks("addmv", (mat, 2), (vec, 1))
    column = input.expand(mat.shape[0]).unsqueeze(1)
    return column.addmm(mat, vec.unsqueeze(1), beta=beta, alpha=alpha).squeeze(1)


@op("addr", "addr_")
@autocast(gpu="narrow")
def addr(input: Tensor, vec1: Tensor, vec2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    dtype = functools.reduce(dtypes.promote_types, (input.dtype, vec1.dtype, vec2.dtype))
    for factor in (beta, alpha):
        if (isinstance(factor, bool) and dtype._kind != "b") or (isinstance(factor, float) and dtype._kind in "bi"):
            raise RuntimeError(f"addr: beta and alpha must not be {type(factor).__name__} for a result of {dtype}")
    precise = dtypes.opmath(dtype)
    product = outer(vec1.to(precise) * alpha, vec2.to(precise))
    kept = input.expand(product.shape).to(precise)
    return (product + (kept * beta if beta else kept.masked_fill(kept != 0, 0))).to(dtype)


@op("addbmm", "addbmm_")
@autocast("narrow")
def addbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    _require_ranks("addbmm", (batch1, 3), (batch2, 3))
    if batch1.shape[::2] != batch2.shape[:2]:
        raise RuntimeError(f"addbmm: batches of shapes {list(batch1.shape)} and {list(batch2.shape)} do not match")
    return input.addmm(batch1.transpose(0, 1).flatten(1), batch2.flatten(0, 1), beta=beta, alpha=alpha)


def _paired_dims(a: Tensor, b: Tensor, dims: Any) -> tuple[Any, Any]:
    dims = (dims.item() if dims.numel() == 1 else dims.tolist()) if isinstance(dims, Tensor) else dims
    if isinstance(dims, tuple | list):
        return dims[0], dims[1]
    if not 0 <= dims <= min(a.ndim, b.ndim):
        raise RuntimeError(f"tensordot expects dims from 0 to the smaller number of dimensions, but got dims={dims}")
    return range(a.ndim - dims, a.ndim), range(dims)


@op("torch.tensordot")
@autocast(cpu="narrow", gpu="widest")
def tensordot(a: Tensor, b: Tensor, dims: Any = 2) -> Tensor:
    require_same_dtype("tensordot", a, b)
    dims_a, dims_b = (wrap_dims(named, tensor.ndim) for named, tensor in zip(_paired_dims(a, b, dims), (a, b)))
    if len(dims_a) != len(dims_b):
        raise RuntimeError("both dimension lists should have same length")
    for dim_a, dim_b in zip(dims_a, dims_b):
        if b.shape[dim_b] == 1 != a.shape[dim_a]:
            a = a.sum(dim_a, True, dtype=a.dtype)
        elif a.shape[dim_a] == 1 != b.shape[dim_b]:
            b = b.sum(dim_b, True, dtype=b.dtype)
        elif a.shape[dim_a] != b.shape[dim_b]:
            raise RuntimeError(
                f"contracted dimensions need to match, but first has size {a.shape[dim_a]} in dim {dim_a} and second "
                f"has size {b.shape[dim_b]} in dim {dim_b}"
            )
    left, right = a.movedim(dims_a, tuple(range(-len(dims_a), 0))), b.movedim(dims_b, tuple(range(len(dims_b))))
    rows, columns = left.shape[: a.ndim - len(dims_a)], right.shape[len(dims_b) :]
    depth = right.shape[: len(dims_b)].numel()
    return left.reshape(rows.numel(), depth).mm(right.reshape(depth, columns.numel())).view(rows + columns)


@op("inner")
@autocast("narrow")
def inner(input: Tensor, other: Tensor) -> Tensor:
    if not input.ndim or not other.ndim:
        return input * other
    if input.shape[-1] != other.shape[-1]:
        raise RuntimeError(f"inner() the last dimension must match but got {list(input.shape)} and {list(other.shape)}")
    return tensordot(input, other, ([-1], [-1]))


@op("kron")
def kron(input: Tensor, other: Tensor) -> Tensor:
    rank = max(input.ndim, other.ndim)
    coarse, fine = ((1,) * (rank - tensor.ndim) + tensor.shape for tensor in (input, other))
    left = input.reshape([size for length in coarse for size in (length, 1)])
    right = other.reshape([size for length in fine for size in (1, length)])
    return (left * right).reshape([first * second for first, second in zip(coarse, fine)])


@op("torch.linalg.cross")
def linalg_cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    require_same_dtype("linalg.cross", input, other)
    if input.ndim != other.ndim:
        raise RuntimeError("linalg.cross: inputs must have the same number of dimensions.")
    if (sizes := (input.size(dim), other.size(dim))) != (3, 3):
        raise RuntimeError(f"linalg.cross: inputs dimension {dim} must have length 3. Got {sizes[0]} and {sizes[1]}")
    dim = wrap_dim(dim, input.ndim)
    return (input * other.roll(-1, dim) - input.roll(-1, dim) * other).roll(-1, dim)


@op("cross")
@autocast(gpu="widest")
def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    if dim is None and 3 not in input.shape:
        raise RuntimeError("no dimension of size 3 in input")
    return linalg_cross(input, other, dim=input.shape.index(3) if dim is None else dim)


def _chained(matrices: Sequence[Tensor]) -> Tensor:
    """Their product, in the order that takes the fewest multiplications."""
    edges = [matrices[0].shape[0], *(matrix.shape[1] for matrix in matrices)]

    @functools.cache
    def cheapest(start: int, end: int) -> tuple[int, int]:
        """The cost of a run of matrices, and where to split it."""
        splits = (
            (cheapest(start, at)[0] + cheapest(at, end)[0] + math.prod(edges[edge] for edge in (start, at, end)), at)
            for at in range(start + 1, end)
        )
        return min(splits, default=(0, end))

    def product(start: int, end: int) -> Tensor:
        split = cheapest(start, end)[1]
        return matrices[start] if split == end else product(start, split).mm(product(split, end))

    return product(0, len(matrices))


@op("torch.linalg.multi_dot")
@autocast("narrow")
def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    if len(tensors) < 2:
        raise RuntimeError(f"multi_dot(): expected at least 2 tensors but got {len(tensors)}")
    first, *middle, last = tensors
    ends = first.unsqueeze(0) if first.ndim == 1 else first, last.unsqueeze(1) if last.ndim == 1 else last
    matrices = [ends[0], *middle, ends[1]]
    for left, right in itertools.pairwise(matrices):
        _require_ranks("multi_dot()", (left, 2), (right, 2))
    return _chained(matrices).view(first.shape[:-1] + last.shape[1:])


@op("torch.chain_matmul")
@autocast(gpu="narrow")
def chain_matmul(*matrices: Any) -> Tensor:
    given = matrices[0] if len(matrices) == 1 and isinstance(matrices[0], tuple | list) else matrices
    _require_ranks("chain_matmul()", *((matrix, 2) for matrix in given))
    return given[0].clone() if len(given) == 1 else multi_dot(given)


def _powers(name: str, x: Tensor, count: int) -> Tensor:
    if count < 0:
        raise RuntimeError(f"{name}: N must be non-negative.")
    factors = x.unsqueeze(-1).expand(*x.shape, count).clone()
    factors[..., :1] = 1
    return factors.cumprod(-1)


@op("torch.linalg.vander")
def linalg_vander(x: Tensor, *, N: int | None = None) -> Tensor:
    x = x if x.ndim else x.unsqueeze(0)
    if (count := x.shape[-1] if N is None else N) <= 1 or x.dtype is dtypes.bool:
        raise RuntimeError("linalg.vander: N must be greater than 1, and x must hold numbers.")
    return _powers("linalg.vander", x, count)


@op("torch.vander")
def vander(x: Tensor, N: int | None = None, increasing: bool = False) -> Tensor:
    _require_ranks("vander", (x, 1))
    powers = _powers("vander", x, len(x) if N is None else N)
    return powers if increasing else powers.flip(1)
