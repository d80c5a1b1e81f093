"""Convolution as an implicit GEMM on the CPU, which unfolds one panel of positions at a time."""

from __future__ import annotations

import math

from torchless.core.lazy import fusion
from torchless.core.primitives.settings import route_cache
from torchless.core.routes.candidate import Direct
from torchless.core.routes.problems import Convolution
from torchless.core.tensor import Tensor, dtypes, empty, viewed
from torchless.core.tensor.layout import Layout, strided
from torchless.engine.backends.cpu.cpu_device import pool
from torchless.engine.codegen import llvm
from torchless.mappings.kernels.cpu.panel_convolution import MOST_FILTERS, MOST_TAPS, Axis, correlate_panels
from torchless.mappings.kernels.cpu.register_tiles import LINES, panel_width

_CACHED_WEIGHTS, _FEWEST_FILTERS = 1 << 17, 256  # values that stay in L2; filters that make up for unfolding
_FEWEST_FOR_DOTS = 64  # filters


@route_cache
def _arrangement(problem: Convolution, input: Layout) -> tuple[Layout, tuple[int, ...], int | None]:
    """The kernel's view of the input, its sizes, and the stride to compile in."""
    geometry, (groups, filters, positions, k) = problem.geometry, problem.sizes
    axes = map(Axis, problem.output.shape[2:], problem.taps, geometry.stride, geometry.dilation, geometry.before)
    dims = list(zip(input.shape[2:], input.strides[2:], axes))
    while len(dims) > 1 and dims[-1][2] == (dims[-1][0], 1, 1, dims[-1][2].dilation, 0):
        # Rows that no window crosses are one long row.
        (rows, row_step, axis), (length, step, _) = dims[-2:]
        if axis.stride != 1 or row_step != length * step:
            break
        merged = Axis(axis.outputs * length, axis.taps, 1, axis.dilation * length, axis.padding * length)
        dims[-2:] = [(rows * length, step, merged)]
    sizes, steps, padded_axes = zip(*[(1, 0, Axis(1, 1, 1, 1, 0))] * (3 - len(dims)), *dims)
    view = strided((*input.shape[:2], *sizes), (*input.strides[:2], *steps), input.dtype, input.device)
    span = min(max(_CACHED_WEIGHTS // k, _FEWEST_FILTERS), MOST_FILTERS - LINES)
    parts = max(round(filters / span), -(-filters // (MOST_FILTERS - LINES)))
    if -(-positions // panel_width(llvm.vector_lanes())) * groups < 8 * pool.count:
        parts = -(-parts // pool.count) * pool.count
    span, stride = -(-filters // (parts * LINES)) * LINES, padded_axes[2].stride
    return view, (span, *(size for axis in padded_axes for size in axis)), stride if stride <= 2 else None


class PanelConvolution(Direct[Convolution]):
    name, kind = "panel convolution", "fprop"

    def supports(self, problem: Convolution) -> bool:
        fits = math.prod(problem.taps) <= MOST_TAPS and len(problem.taps) <= 3 and min(problem.geometry.before) >= 0
        return fits and dtypes.opmath(problem.input.dtype) is dtypes.float32

    def pays(self, problem: Convolution) -> bool:
        """With AVX2, im2col and BLAS are faster. So are bf16 dot instructions, once they make up for im2col."""
        has_dots = problem.input.dtype is dtypes.bfloat16 and llvm.multiplies_bfloat16()
        if has_dots and (problem.is_matmul or problem.sizes[1] >= _FEWEST_FOR_DOTS):
            return False
        return llvm.vector_lanes() == 16 and problem.sizes[2] >= 16 and not problem.is_depthwise

    def run(self, problem: Convolution, input: Tensor, weight: Tensor) -> Tensor:
        input = input.contiguous() if input._layout.strides[-1] > 1 else input  # transposing beats gathering
        (groups, filters, _, k), input = problem.sizes, fusion.stored(input.float())
        matrices = fusion.stored(weight.float().reshape(groups, filters, k))
        view, sizes, stride = _arrangement(problem, input._layout)
        result, source = empty(problem.out.shape, dtypes.float32, input.device), viewed(input, view)
        work = result.numel() * (k + 16) // 16
        fusion.launch(correlate_panels, [result.flatten(2)], source, matrices, *sizes, work=work, stride=stride)
        return result
