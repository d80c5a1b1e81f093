"""Matmuls by a quantised weight on the CPU, whose loops must vectorise."""

from __future__ import annotations

import math
from typing import Any

from torchless.core.backends.common.dequantising import Gemv, InSlices, blocks_of, runs_along_k
from torchless.core.backends.common.matmul import GEMV_ROWS, for_gemm
from torchless.core.backends.cpu import gemm, gemv, panel_matmul
from torchless.core.lazy import blocking
from torchless.core.routes.problems import Blocks, Matmul
from torchless.core.tensor import Tensor, dtypes, empty, strides, uninitialised, viewed
from torchless.core.tensor.layout import Layout
from torchless.engine.backends.cpu.cpu_device import host
from torchless.mappings.kernels.cpu import dequantising_gemv
from torchless.mappings.kernels.cpu.dequantising_gemv import SHORT_RUN


def _contiguous_dims(blocks: Blocks) -> list[int]:
    return [dim for dim in range(1, len(blocks.view.shape)) if all(each.strides[dim] <= 1 for each in blocks.sources)]


class VectorGemv(Gemv):
    kernel = staticmethod(dequantising_gemv.dequantising_gemv)
    most_rows = 8

    def longest_run(self, problem: Matmul) -> int:
        """The bytes in a register."""
        return 4 * host.vector_lanes

    def innermost(self, blocks: Blocks) -> int:
        """A sum may take its terms in any order, so this is the longest along which the sources are contiguous."""
        return max(_contiguous_dims(blocks), key=blocks.view.shape.__getitem__)

    def adapted(self, problem: Matmul, left: Layout) -> tuple[Layout, dict[str, Any]]:
        """Bytes that hold one value each are widened as they are loaded, which is as fast in any order."""
        is_packed = max(map(blocking.distinct_values, blocks_of(problem).sources)) < problem.b.numel
        if not (is_packed and host.vector_lanes == 8 and left.shape[-1] == 32):
            return left, {"in_lanes": False}
        last = left.rank - 1
        halves = blocking.split(blocking.split(left, last, 16), last + 1, 4)
        return strides.transposed(halves, last, last + 1), {"in_lanes": True}

    def supports(self, problem: Matmul) -> bool:
        if not super().supports(problem) or not _contiguous_dims(blocks_of(problem)):
            return False
        view, order, kept = self.arrangement(problem)
        columns = [view.shape[dim] for dim in order[2:-1] if kept[dim]]
        return view.shape[order[-1]] >= 8 and math.prod(columns) <= 32 and max(columns, default=0) <= SHORT_RUN


class InLongRuns(InSlices):
    name, most_slices = "dequantising matmul in long runs", 12

    def operands(self, problem: Matmul, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """Where neighbours in k share a byte, all the first ones of a block come first, so that a loop vectorises."""
        (layout, leading, _), view = blocks_of(problem), viewed(b, blocks_of(problem).view)
        if runs_along_k(problem) and view.ndim - leading >= 2 and layout.shape[-1] <= 4 and layout.shape[-2] >= 16:
            a, view = a.reshape(len(a), -1, *layout.shape[-2:]).mT.reshape(a.shape), view.mT
        return for_gemm(a.float()), view


class ByPanels(InLongRuns):
    """`a` is packed once, for all slices."""

    name = "dequantising panel matmul"
    supports = staticmethod(runs_along_k)
    pays = staticmethod(panel_matmul.Float32().pays)

    def run(self, problem: Matmul, a: Tensor, b: Tensor) -> Tensor:
        a, view = self.operands(problem, a, b)
        panels, result = panel_matmul.in_panels(a), uninitialised(problem.out)
        for start, weight in self.slices(view, blocks_of(problem).leading, True, dtypes.float32):
            panel_matmul.multiply_into("fma", result.narrow(1, start, len(weight)), panels, weight, weight._layout)
        return result


class SplitK(InLongRuns):
    """The slices divide k and their products are accumulated, so that BLAS packs no operand twice."""

    name = "dequantising split-K matmul"

    def supports(self, problem: Matmul) -> bool:
        return min(problem.out.shape) > 1 and host.has_blas

    def pays(self, problem: Matmul) -> bool:
        return problem.out.shape[0] > gemv.MOST_ROWS and problem.out.shape[1] > GEMV_ROWS

    def run(self, problem: Matmul, a: Tensor, b: Tensor) -> Tensor:
        (a, view), along_k = self.operands(problem, a, b), runs_along_k(problem)
        result = empty(problem.out.shape, dtypes.float32, a.device)
        for start, weight in self.slices(view, blocks_of(problem).leading, not along_k, dtypes.float32):
            weight = weight.t() if along_k else weight
            columns = a.narrow(1, start, len(weight))
            if len(weight) > 1:
                gemm.multiply_into(result, columns, weight, keep=start > 0)
            else:  # BLAS takes no size of 1
                result.addcmul_(columns, weight) if start else result.copy_(columns * weight)
        return result.to(problem.out.dtype)
