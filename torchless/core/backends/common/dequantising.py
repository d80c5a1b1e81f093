"""Matmuls by a quantised weight, whose program unpacks and scales it with elementwise ops that are still pending."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from torchless.core.backends.common.matmul import for_gemm
from torchless.core.lazy import blocking, fusion
from torchless.core.primitives.pointwise import copied
from torchless.core.routes.candidate import Candidate, Direct
from torchless.core.routes.matmul import multiply, operand_dtype
from torchless.core.routes.problems import Blocks, Matmul, Route
from torchless.core.tensor import Tensor, dtypes, strides, uninitialised, viewed, wrap
from torchless.core.tensor.layout import Layout, expanded, packed
from torchless.mappings.kernels.common.copy_loops import store

_SMALLEST_SLICE = 1 << 15  # values


def blocks_of(problem: Matmul) -> Blocks:
    assert problem.blocks is not None
    return problem.blocks


def runs_along_k(problem: Matmul) -> bool:
    """Whether the blocks do. They are then those of the transpose of `b`."""
    return problem.b.strides[0] < problem.b.strides[1]


class Gemv(Candidate[Matmul]):
    """For a few rows: each value of the weight is used as it is computed, and none is stored."""

    name, kind = "dequantising GEMV", "quantised matmul"
    kernel: Callable[..., None]
    most_rows = 4

    @abstractmethod
    def innermost(self, blocks: Blocks) -> int:
        """The dimension of the view that the kernel goes along."""

    def longest_run(self, problem: Matmul) -> int:
        return 64 if problem.a.shape[0] <= 2 else 32

    def arrangement(self, problem: Matmul) -> tuple[Layout, list[int], list[bool]]:
        """The kernel's view of the weight, the order in which it takes those dimensions, and which are part of n."""
        (view, leading, _), last = blocks_of(problem), self.innermost(blocks_of(problem))
        width = math.gcd(view.shape[last], self.longest_run(problem))
        if last == leading or width < view.shape[last]:
            view, leading, last = blocking.split(view, last, width), leading + (last < leading), last + 1
        order = [0, leading, *(dim for dim in range(1, len(view.shape)) if dim not in (leading, last)), last]
        return view, order, [dim < leading for dim in range(len(order))]

    def adapted(self, problem: Matmul, left: Layout) -> tuple[Layout, dict[str, Any]]:
        """The view of `a` that has its values in the kernel's order, and any further options of the kernel."""
        return left, {}

    def supports(self, problem: Matmul) -> bool:
        return runs_along_k(problem) and problem.a.shape[0] <= self.most_rows

    def workspace(self, problem: Matmul) -> int:
        return 4 * problem.a.numel

    def build(self, problem: Matmul) -> Route:
        (view, order, kept), out, rows = self.arrangement(problem), problem.out, problem.a.shape[0]
        along_k = [1 if is_kept else size for size, is_kept in zip(view.shape, kept)]
        block, dims = tuple(view.shape[dim] for dim in order[2:]), (0, *[dim + 1 for dim in order])
        split = strides.reshaped(problem.a, (rows, *along_k))
        assert split is not None
        ordered, right = strides.permuted(split, dims), strides.permuted(view, tuple(order))
        given, options = self.adapted(problem, ordered)
        wanted, dense = (packed(each.shape, dtypes.float32, out.device) for each in (given, ordered))
        is_ready = given.contiguous and given.dtype is dtypes.float32
        left = expanded(strides.dropped(dense, 1), (rows, dense.shape[2], *block))
        in_blocks = packed((rows, *view.shape[: sum(kept)]), out.dtype, out.device)
        target = strides.permuted(in_blocks, (0, *[dim + 1 for dim in order if kept[dim]]))
        options |= {"height": rows, "block": block, "kept": tuple(kept[dim] for dim in order[2:])}

        def run(a: Tensor, b: Tensor) -> Tensor:
            a, result = fusion.stored(a if is_ready else copied(viewed(a, given), wanted)), uninitialised(out)
            operands = viewed(a, left), viewed(b, right)
            fusion.launch(self.kernel, [viewed(result, target)], *operands, work=view.numel, **options)
            return result

        return run


class InSlices(Direct[Matmul]):
    """A slice of the weight is stored at a time, and takes an ordinary matmul."""

    name, kind = "dequantising matmul", "quantised matmul"
    most_slices = 6

    def workspace(self, problem: Matmul) -> int:
        return 4 * (problem.a.numel + problem.b.numel + problem.out.numel)

    def operands(self, problem: Matmul, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """`a` as the matmuls take it, and the weight in blocks."""
        return for_gemm(a.to(operand_dtype(problem.a, a.dtype))), viewed(b, blocks_of(problem).view)

    def slices(self, view: Tensor, leading: int, by_rows: bool, dtype: dtypes.dtype) -> Iterator[tuple[int, Tensor]]:
        """The view's matrix in parts, each with the row or column at which it starts. They share their memory."""
        dim, (size, *inner) = (0, view.shape[:leading]) if by_rows else (leading, view.shape[leading:])
        count, multiple = min(self.most_slices, view.numel() // _SMALLEST_SLICE), 16 // math.gcd(math.prod(inner), 16)
        step = -(-size // (count * multiple)) * multiple
        memory = uninitialised(packed((view.numel() // size * min(step, size),), dtype, view.device))._storage
        for start in range(0, size, step):
            part = view.narrow(dim, start, min(step, size - start))
            stored = wrap(memory, packed(part.shape, dtype, view.device))
            fusion.may_fold_again(view._storage)
            fusion.launch(store, [stored], part, batch=part.ndim)
            yield start * math.prod(inner), stored.view(part.shape[:leading].numel(), -1)

    def run(self, problem: Matmul, a: Tensor, b: Tensor) -> Tensor:
        (a, view), result, along_k = self.operands(problem, a, b), uninitialised(problem.out), runs_along_k(problem)
        for start, weight in self.slices(view, blocks_of(problem).leading, along_k, a.dtype):
            part = multiply(a, weight.t() if along_k else weight, dtypes.promote_types(a.dtype, result.dtype))
            fusion.launch(store, [result.narrow(1, start, part.size(1))], part, batch=2)
        return result
