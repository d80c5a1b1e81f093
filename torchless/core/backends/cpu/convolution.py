"""Depthwise convolutions and col2im on the CPU."""

from __future__ import annotations

import math

from torchless.core.backends.common.convolution import Depthwise, in_planes, mirrored, window_gradients
from torchless.core.lazy import fusion
from torchless.core.routes.candidate import Direct
from torchless.core.routes.problems import Convolution
from torchless.core.tensor import Tensor, dtypes, empty, uninitialised
from torchless.core.tensor.layout import image_pieces, packed
from torchless.core.tensor.shape_caches import shape_cache
from torchless.engine.backends.cpu.cpu_device import host
from torchless.mappings.kernels.common.depthwise import MOST_TAPS
from torchless.mappings.kernels.cpu import col2im, depthwise_planes
from torchless.mappings.kernels.cpu.depthwise_planes import Bands

_LEAST_NARROWING_WORK = 1 << 18  # multiplications. Fewer would not earn back a kernel's compilation


@shape_cache
def _bands(problem: Convolution) -> Bands:
    """The bands of rows that `depthwise_planes` pads at a time. Their height is 0 if no row fits."""
    geometry, rows, (down, across) = problem.geometry, problem.output.shape[2], problem.taps
    pitch = problem.input.shape[3] + geometry.before[1] + geometry.after[1]
    bands = Bands(0, pitch, *geometry.before, *geometry.dilation)
    most = (depthwise_planes.ROOM - bands.offset(down - 1, across - 1)) // (pitch * geometry.stride[0])
    return bands._replace(height=-(-rows // -(-rows // most))) if most > 0 else bands


class DepthwisePlanes(Direct[Convolution]):
    name, kind = "depthwise convolution by planes", "fprop"

    def supports(self, problem: Convolution) -> bool:
        geometry = problem.geometry
        is_plain = problem.is_depthwise and problem.sizes[1] == 1 and geometry.stride in ((1, 1), (2, 2))
        fits = is_plain and math.prod(problem.taps) <= MOST_TAPS and min(*geometry.before, *geometry.after) >= 0
        return fits and dtypes.opmath(problem.input.dtype) is dtypes.float32 and _bands(problem).height > 0

    def run(self, problem: Convolution, input: Tensor, weight: Tensor) -> Tensor:
        result, stride = empty(problem.out.shape, dtypes.float32, input.device), problem.geometry.stride[0]
        operands, work = (in_planes(input), weight[:, 0].float(), *_bands(problem)), 4 * result.numel()
        fusion.launch(depthwise_planes.slide_planes, [result], *operands, work=work, taps=problem.taps, stride=stride)
        return result


class DepthwiseWgrad(DepthwisePlanes):
    name, kind = "depthwise wgrad", "wgrad"

    def run(self, problem: Convolution, input: Tensor, gradient: Tensor) -> Tensor:
        result, operands = uninitialised(problem.out), (in_planes(input), in_planes(gradient), *_bands(problem))
        fusion.launch(depthwise_planes.weigh_planes, [result[:, 0]], *operands, stride=problem.geometry.stride[0])
        return result


class DepthwiseRows(Depthwise):
    """Short rows vectorise badly."""

    name, merges_rows = "depthwise convolution in one row", True


def _narrows(problem: Convolution, channels: int, results: int) -> bool:
    """To as few channels as a picture has. They would not fill a vector, and their windows are far the smaller."""
    return results <= 3 and channels >= 4 * results and max(problem.taps) > 1 and problem.work >= _LEAST_NARROWING_WORK


class Col2im(Direct[Convolution]):
    """A band of the input's rows at a time gathers from the gradients of the windows that cover it."""

    name, kind = "col2im dgrad", "dgrad"

    def supports(self, problem: Convolution) -> bool:
        return min(problem.geometry.before) >= 0

    def pays(self, problem: Convolution) -> bool:
        return max(problem.geometry.stride) > 1 or _narrows(problem, problem.sizes[1], problem.weight.shape[1])

    def run(self, problem: Convolution, gradient: Tensor, weight: Tensor) -> Tensor:
        geometry, (_, channels, height, *_), rows = problem.geometry, problem.input.shape, gradient.shape[2]
        step, reach = geometry.stride[0], geometry.dilation[0] * (problem.taps[0] - 1)
        result, per_row = uninitialised(problem.out), math.prod((channels, *problem.taps, *gradient.shape[3:]))
        limit = max(host.scratch_values // 2, weight.numel(), 8 * per_row * (reach // step + 1))  # bands overlap
        weight = weight.contiguous()
        for images, band in image_pieces(len(gradient), height, -(-per_row * rows // height), limit):
            top = band.start + geometry.before[0]
            first = min(max((top - reach) // step, 0), rows - 1)
            last = max((band.stop - 1 + geometry.before[0]) // step, first)
            windows = window_gradients(problem, gradient[images, :, first : last + 1], weight)
            sizes = *geometry.stride, *geometry.dilation, top - first * step, *geometry.before[1:]
            fusion.launch(col2im.add_windows, [result[images, :, band]], windows, *sizes)
        return result


class FpropByCol2im(Col2im):
    """Without strides, a convolution is the dgrad of its mirrored filters."""

    name, kind = "col2im convolution", "fprop"

    def supports(self, problem: Convolution) -> bool:
        return max(problem.geometry.stride) == 1 and min(problem.reversed().before) >= 0

    def pays(self, problem: Convolution) -> bool:
        return _narrows(problem, problem.weight.shape[1], problem.sizes[1])

    def run(self, problem: Convolution, input: Tensor, weight: Tensor) -> Tensor:
        weight, out = mirrored(problem, weight), packed(problem.out.shape, dtypes.opmath(input.dtype), input.device)
        return super().run(Convolution("dgrad", out, weight._layout, problem.input, problem.reversed()), input, weight)
