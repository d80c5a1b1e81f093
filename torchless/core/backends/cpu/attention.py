"""The CPU's kernels for FlashAttention-2."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torchless.core.backends.common.matmul import is_row_major
from torchless.core.backends.cpu.panel_matmul import beats_blas
from torchless.core.lazy import fusion
from torchless.core.lazy.launch import start
from torchless.core.primitives.pointwise import copied
from torchless.core.routes.candidate import Candidate, Direct
from torchless.core.routes.problems import Attention, Route
from torchless.core.tensor import Tensor, allocated, dtypes, empty
from torchless.core.tensor.layout import Layout, packed, strided
from torchless.engine.backends.cpu.cpu_device import host
from torchless.mappings.kernels.cpu import cpu_attention, panel_attention

_FEWEST_FOR_BLAS, _FEWEST_FOR_PANELS = 4, 12  # queries


def _copy_for_blas(layout: Layout) -> Layout | None:
    dtype = dtypes.opmath(layout.dtype)
    return None if layout.dtype is dtype and is_row_major(layout) else packed(layout.shape, dtype, layout.device)


def _stored(tensor: Tensor, copy: Layout | None) -> Tensor:
    tensor = tensor if copy is None else copied(tensor, copy)
    fusion.materialise(tensor._storage)
    return tensor


def _suits_blas(problem: Attention) -> bool:
    return min(*problem.query.shape[-2:], *problem.value.shape[-2:]) > 1 and host.has_blas


class ByLoops(Candidate[Attention]):
    name, kind = "attention by loops", "attention"
    kernel: Callable[..., None] = staticmethod(cpu_attention.attend)
    options: tuple[tuple[str, Any], ...] = (("by_blas", False),)

    def copies(self, problem: Attention) -> list[Layout | None]:
        """Of the query, key and value, where the kernel cannot read them as they are."""
        return [None] * 3

    def workspace(self, problem: Attention) -> int:
        return sum(copy.nbytes for copy in self.copies(problem) if copy)

    def build(self, problem: Attention) -> Route:
        out, kernel, caps, (of_query, of_key, of_value) = problem.out, self.kernel, problem.caps, self.copies(problem)
        precise = strided(out.shape, out.strides, dtypes.opmath(out.dtype), out.device)
        work = max(problem.work // 8, problem.work // out.shape[-2] // 2)  # few queries still read every key
        settings = dict[str, Any](self.options, batch=len(out.shape) - 2, work=work)
        settings |= {"variant": problem.variant, "with_logsumexp": problem.with_logsumexp}

        def run(scale: float, query: Tensor, key: Tensor, value: Tensor, *others: Tensor) -> Tensor:
            operands = _stored(query, of_query), _stored(key, of_key), _stored(value, of_value)
            result, number = allocated(precise), fusion.Number(scale, precise.dtype)
            fusion.launch(kernel, [result], *operands, number, *caps, *others, **settings)
            return result if precise is out else copied(result, out)

        if len(problem.operands) > 3 or caps or of_query or of_key or of_value:
            return run
        plan = fusion.stored_plan(kernel, precise, *problem.operands, precise.dtype, **settings)
        assert plan is not None

        def run_plan(scale: float, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            start(plan, result := allocated(precise), query, key, value, scale)
            return result if precise is out else copied(result, out)

        return run_plan


class ByBlas(ByLoops):
    name, options = "attention by BLAS", (("by_blas", True),)
    supports = staticmethod(_suits_blas)

    def pays(self, problem: Attention) -> bool:
        return problem.query.shape[-2] >= _FEWEST_FOR_BLAS

    def copies(self, problem: Attention) -> list[Layout | None]:
        return [*map(_copy_for_blas, (problem.query, problem.key, problem.value))]


class ByPanels(ByLoops):
    name, kernel, options = "attention by panels", staticmethod(panel_attention.attend_panels), ()

    def supports(self, problem: Attention) -> bool:
        sizes = problem.key.shape[-1], problem.value.shape[-1]
        fits = min(*sizes, problem.key.shape[-2]) > 1 and max(sizes) <= panel_attention.LARGEST_HEAD_DIM
        return fits and dtypes.opmath(problem.out.dtype) is dtypes.float32

    def pays(self, problem: Attention) -> bool:
        queries = problem.query.shape[-2]  # with spans, a panel's few queries leave fewer keys to compute in vain
        return queries >= _FEWEST_FOR_PANELS and beats_blas(_FEWEST_FOR_PANELS if problem.spans else queries)

    def copies(self, problem: Attention) -> list[Layout | None]:
        return [None, _copy_for_blas(problem.key), _copy_for_blas(problem.value)]


class Backward(Direct[Attention]):
    name, kind = "attention backward by BLAS", "attention backward"
    kernel: Callable[..., None] = staticmethod(cpu_attention.attention_gradients)

    def supports(self, problem: Attention) -> bool:
        return _suits_blas(problem) and problem.value.shape[-1] <= cpu_attention.LARGEST_VALUE_DIM

    def workspace(self, problem: Attention) -> int:
        return sum(copy.nbytes for copy in map(_copy_for_blas, problem[2:5]) if copy)

    def run(
        self, problem: Attention, scale: float, logsumexp: Tensor, delta: Tensor, *operands: Tensor
    ) -> list[Tensor]:
        inputs = [operands[0], *(_stored(each, _copy_for_blas(each._layout)) for each in operands[1:4])]
        found = [empty(each._layout.shape, each.dtype, each.device) for each in inputs[1:]]
        settings: dict[str, Any] = {"batch": inputs[0].ndim - 2, "work": problem.work // 2, "variant": problem.variant}
        others: Any = logsumexp, _stored(delta, None), fusion.Number(scale, delta.dtype), *problem.caps, *operands[4:]
        fusion.launch(self.kernel, found, *inputs, *others, **settings)
        return found


class BackwardByPanels(Backward):
    name, kernel = "attention backward by panels", staticmethod(panel_attention.panel_gradients)

    def supports(self, problem: Attention) -> bool:
        sizes = problem.key.shape[-1], problem.value.shape[-1]
        fits = min(*sizes, problem.key.shape[-2]) > 1 and max(sizes) <= panel_attention.LARGEST_BACKWARD_DIM
        return fits and dtypes.opmath(problem.query.dtype) is dtypes.float32

    def pays(self, problem: Attention) -> bool:
        return problem.query.shape[-2] >= _FEWEST_FOR_PANELS and beats_blas(problem.query.shape[-2])
