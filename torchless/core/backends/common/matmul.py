"""Matmuls for any device and dtype, and what other candidates for them share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

from torchless.core.lazy import fusion, launch
from torchless.core.primitives.pointwise import copied
from torchless.core.routes.candidate import Candidate
from torchless.core.routes.matmul import multiply
from torchless.core.routes.problems import Matmul, Route
from torchless.core.tensor import Tensor, allocated, uninitialised, viewed, wrap
from torchless.core.tensor.layout import Layout, packed
from torchless.mappings.kernels.common import matmul_loops

GEMV_ROWS = 3  # up to this many, reading the other operand is the whole cost


def is_row_major(layout: Layout) -> bool:
    return layout.strides[-1] == 1 and layout.strides[-2] >= layout.shape[-1]


def suits_gemm(layout: Layout) -> bool:
    """Whether its matrices are row-major or column-major, as BLAS takes them."""
    return is_row_major(layout) or (layout.strides[-2] == 1 and layout.strides[-1] >= layout.shape[-2])


def for_gemm(operand: Tensor) -> Tensor:
    is_ready = suits_gemm(operand._layout)
    return fusion.stored(operand if is_ready else copied(operand, packed(operand.shape, operand.dtype, operand.device)))


def one_launch(kernel: Callable[..., None], problem: Matmul, *sizes: int, **options: Any) -> Route:
    out = problem.out
    plan = fusion.stored_plan(kernel, out, problem.a, problem.b, *sizes, batch=len(out.shape) - 2, **options)
    assert plan is not None

    def run(a: Tensor, b: Tensor) -> Tensor:
        launch.start_binary(
            plan, result := allocated(out), a, b
        )  # values are read many times, so pending work is stored
        return result

    return run


class Composed(Candidate[Matmul]):
    """A matmul in other ops, which need tensors of the problem's layouts."""

    kind = "matmul"

    def build(self, problem: Matmul) -> Route:
        return lambda a, b: self.run(problem, viewed(a, problem.a), viewed(b, problem.b))

    @abstractmethod
    def run(self, problem: Matmul, a: Tensor, b: Tensor) -> Tensor: ...


class Naive(Candidate[Matmul]):
    """One dot product for each result."""

    name, kind = "naive matmul", "matmul"

    def build(self, problem: Matmul) -> Route:
        return one_launch(matmul_loops.dot_products, problem, work=problem.work // 4, per_block=False)


class InRealParts(Composed):
    """One real matmul: each row of `b` is followed by i times itself, which the imaginary parts of `a` then meet."""

    name = "complex matmul"

    def supports(self, problem: Matmul) -> bool:
        return problem.a.dtype is problem.out.dtype and problem.a.dtype.is_complex and problem.a.dtype.itemsize > 4

    def pays(self, problem: Matmul) -> bool:
        return min(problem.out.shape[-2:]) > GEMV_ROWS

    def workspace(self, problem: Matmul) -> int:
        return (problem.a.numel + 3 * problem.b.numel) * problem.out.dtype.itemsize

    def run(self, problem: Matmul, a: Tensor, b: Tensor) -> Tensor:
        out, real, (*batch, k, n) = problem.out, a.dtype.to_real(), b.shape
        doubled = uninitialised(packed((*batch, k, 2, n), out.dtype, out.device))
        doubled[..., 0, :], doubled[..., 1, :] = b, b * 1j
        whole = packed(a.shape, out.dtype, out.device)
        a = a if a._layout is whole else copied(a, whole)
        b = wrap(doubled._storage, packed((*batch, 2 * k, 2 * n), real, out.device))
        return wrap(multiply(a.view(real), b, real)._storage, out)
