"""Matmuls of a few rows, which read the other operand in place. BLAS would copy it first."""

from __future__ import annotations

from torchless.core.backends.common.matmul import GEMV_ROWS, one_launch
from torchless.core.lazy import fusion
from torchless.core.lazy.launch import start
from torchless.core.routes.candidate import Candidate
from torchless.core.routes.matmul import multiply, route
from torchless.core.routes.problems import GroupedMatmul, Matmul, Route
from torchless.core.tensor import Tensor, allocated, dtypes, strides, viewed
from torchless.core.tensor.layout import packed
from torchless.engine.backends.cpu.cpu_device import pool
from torchless.engine.codegen import llvm
from torchless.mappings.kernels.cpu import gemv, small_matmul

MOST_ROWS = 32  # for which that is faster. Twice as many where half precision would be widened for BLAS


class Unrolled(Candidate[Matmul]):
    name, kind = "unrolled matmul", "matmul"

    def supports(self, problem: Matmul) -> bool:
        is_real = problem.a.dtype is problem.b.dtype and problem.a.dtype.is_floating_point
        return is_real and max(problem.sizes[2:]) <= small_matmul.LARGEST

    def pays(self, problem: Matmul) -> bool:
        return problem.out.numel >= 1 << 13  # fewer would not earn back its compilation

    def build(self, problem: Matmul) -> Route:
        *_, n, k = problem.sizes
        return one_launch(small_matmul.unrolled_rows, problem, work=problem.work // 2, steps=k, columns=n)


class RegisterBlocked(Candidate[Matmul]):
    name, kind = "register-blocked GEMV", "matmul"

    def supports(self, problem: Matmul) -> bool:
        return problem.a.strides[-1] == problem.b.strides[-2] == 1 and dtypes.opmath(problem.b.dtype) is dtypes.float32

    def pays(self, problem: Matmul) -> bool:
        _, m, n, k = problem.sizes
        is_widened = problem.b.dtype.itemsize < 4 and llvm.vector_lanes() < 8  # see `gemm.PACKED`
        return k >= 64 and n > GEMV_ROWS and m <= MOST_ROWS * (2 if is_widened else 1)

    def build(self, problem: Matmul) -> Route:
        if (m := problem.sizes[1]) > 2 and problem.a.dtype is not dtypes.float32:  # it is read once for each block
            return lambda a, b: multiply(viewed(a, problem.a).float(), viewed(b, problem.b), problem.out.dtype)
        height, width = (m, 4) if m <= 2 else (4, 3) if m <= 4 else (3, 4)
        return one_launch(
            gemv.dot_blocks, problem, work=problem.work // 4, height=height, width=width, apart=m <= height
        )


class Grouped(Candidate[GroupedMatmul]):
    """For a mixture of experts that generates text. Python reads no offsets, and so need not wait for them."""

    name, kind = "grouped GEMV", "grouped matmul"

    def supports(self, problem: GroupedMatmul) -> bool:
        is_typed = problem.b.dtype in (dtypes.float32, dtypes.bfloat16, dtypes.float16)
        return is_typed and problem.a.strides[1] == problem.b.strides[1] == 1

    def pays(self, problem: GroupedMatmul) -> bool:
        return problem.a.shape[0] <= problem.b.shape[0]  # each row reads a whole matrix

    def build(self, problem: GroupedMatmul) -> Route:
        out, left, right, _ = problem
        table = packed(right.shape[:1], dtypes.int32, out.device)
        layouts = strides.unsqueezed(out, 1), strides.unsqueezed(left, 1), right, table
        plan = fusion.stored_plan(gemv.grouped_dots, *layouts, batch=None, work=out.numel * left.shape[1] // 4)
        assert plan is not None

        def run(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
            start(plan, result := allocated(out), a, b, ends.contiguous())
            return result

        return run


class Transposed(Candidate[Matmul]):
    """A column-major matrix times one column, as that row times a row-major matrix."""

    name, kind = "transposed GEMV", "matmul"

    def supports(self, problem: Matmul) -> bool:
        return problem.out.shape[-1] == 1 < problem.out.shape[-2] and problem.a.dtype is problem.b.dtype

    def pays(self, problem: Matmul) -> bool:
        return problem.a.strides[-2] == 1 and problem.a.shape[-2] > GEMV_ROWS

    def build(self, problem: Matmul) -> Route:
        out, last = problem.out, len(problem.out.shape) - 1
        row, matrix = (strides.transposed(each, last - 1, last) for each in (problem.b, problem.a))
        swapped = route(row, matrix, out.dtype)
        return lambda a, b: viewed(swapped(b, a), out)


class Axpy(Candidate[Matmul]):
    name, kind = "axpy GEMV", "matmul"

    def supports(self, problem: Matmul) -> bool:
        return not problem.out.dtype.is_complex

    def pays(self, problem: Matmul) -> bool:
        return problem.b.strides[-1] == 1 and problem.b.shape[-1] > GEMV_ROWS

    def build(self, problem: Matmul) -> Route:
        n = problem.b.shape[-1]
        tiles = -(-n // (gemv.WIDEST * pool.count)) * pool.count
        return one_launch(gemv.scaled_rows, problem, -(-n // (tiles * 32)) * 32, work=problem.work // 4)
