"""Convolutions and their gradients for any device and dtype, most of them as matmuls."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from torchless.core.lazy import fusion
from torchless.core.primitives.padding import padded
from torchless.core.primitives.reducing import reduced
from torchless.core.routes import matmul
from torchless.core.routes.candidate import Direct
from torchless.core.routes.convolution import fprop
from torchless.core.routes.problems import Convolution, Route
from torchless.core.tensor import Tensor, dtypes, empty, strides, uninitialised, wrap
from torchless.core.tensor.layout import Layout, Shape, expanded, image_pieces, packed
from torchless.mappings.kernels.common import depthwise


def in_planes(input: Tensor) -> Tensor:
    """Channels-last is transposed first, a tile at a time, which is faster than gathering from it."""
    return fusion.stored(input.contiguous()) if input._layout.strides[-1] > 1 else input


def _windows(problem: Convolution, input: Tensor) -> Tensor:
    """A view of the padded input as (groups, channels of a group, *taps, images, *output)."""
    geometry, per_group = problem.geometry, problem.weight.shape[1]
    input = in_planes(input) if math.prod(problem.taps) > 1 else input
    if any(geometry.before) or any(geometry.after):
        input = padded(input, geometry.before, geometry.after)
    image, channel, *spatial = fusion.stored(input).stride()
    taps, steps = (map(int.__mul__, spatial, factors) for factors in (geometry.dilation, geometry.stride))
    shape = geometry.groups, per_group, *problem.taps, len(input), *problem.output.shape[2:]
    return input.as_strided(shape, (channel * per_group, channel, *taps, image, *steps))


def _im2col(problem: Convolution, input: Tensor) -> Iterator[tuple[tuple[slice, ...], Tensor]]:
    """The windows as matrices (groups, k, positions), each with its index in the output."""
    (groups, _, _, k), windows, leading = problem.sizes, _windows(problem, input), len(problem.taps) + 2
    assert problem.out.backend is not None
    limit = max(problem.out.backend.scratch_values, problem.weight.numel)  # each piece reads all the weights
    for images, *bands in _pieces(windows.shape[leading:], groups * k, limit):
        yield (images, slice(None), *bands), windows[(*[slice(None)] * leading, images, *bands)].reshape(groups, k, -1)


def _pieces(sizes: Shape, per_position: int, limit: int) -> Iterator[tuple[slice, ...]]:
    """Of (images, *output). A frame of a video that is too large is cut like an image."""
    per_row = per_position * math.prod(sizes[2:])
    if per_row <= limit or len(sizes) == 2:
        return image_pieces(sizes[0], sizes[1], per_row, limit)
    return ((slice(at, at + 1), *rest) for at in range(sizes[0]) for rest in _pieces(sizes[1:], per_position, limit))


def _by_group(tensor: Tensor, groups: int) -> Tensor:
    """(images, channels, ...) as matrices (groups, channels of a group, positions)."""
    return tensor.transpose(0, 1).reshape(groups, tensor.shape[1] // groups, -1)


def window_gradients(problem: Convolution, gradient: Tensor, weight: Tensor) -> Tensor:
    """Of each window of the input, as (channels, *taps, images, *output), before overlapping ones are added."""
    groups, filters, _, k = problem.sizes
    found = matmul.multiply(weight.reshape(groups, filters, k).mT, _by_group(gradient, groups), problem.out.dtype)
    return found.view(problem.input.shape[1], *problem.taps, len(gradient), *gradient.shape[2:])


def mirrored(problem: Convolution, weight: Tensor) -> Tensor:
    """The weight of the `reversed` convolution, in which filters and channels change places."""
    flipped = weight.flip(tuple(range(2, weight.ndim))) if max(problem.taps) > 1 else weight
    return flipped.unflatten(0, (problem.geometry.groups, -1)).transpose(1, 2).flatten(0, 1)


class Pointwise(Direct[Convolution]):
    """A 1x1 convolution is a matmul for each image."""

    name, kind, fuses_bias = "1x1 convolution", "fprop", True

    def _fused(self, problem: Convolution, bias: Layout) -> Route | None:
        (images, channels, *_), filters = problem.input.shape, problem.weight.shape[0]
        a, b = strides.reshaped(problem.weight, (filters, -1)), strides.reshaped(problem.input, (images, channels, -1))
        dtype, bias = problem.out.dtype, strides.unsqueezed(bias, 1)
        return matmul.special_route(expanded(a, (images, -1, -1)), b, dtype, bias) if a and b else None

    def supports(self, problem: Convolution) -> bool:
        return problem.is_matmul and (problem.bias is None or self._fused(problem, problem.bias) is not None)

    def run(self, problem: Convolution, input: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
        if problem.bias and (route := self._fused(problem, problem.bias)):
            return wrap(route(weight, input, *bias)._storage, problem.out)
        result = matmul.multiply(weight.flatten(1).expand(len(input), -1, -1), input.flatten(2), problem.out.dtype)
        return result.view(problem.out.shape)


class Depthwise(Direct[Convolution]):
    name, kind = "depthwise convolution", "fprop"
    merges_rows = False  # into one long row, of which the padding's part is thrown away

    def supports(self, problem: Convolution) -> bool:
        return problem.is_depthwise and not (self.merges_rows and max(problem.geometry.stride) > 1)

    def workspace(self, problem: Convolution) -> int:
        sizes = map(sum, zip(problem.input.shape[2:], problem.geometry.before, problem.geometry.after, strict=True))
        return 3 * math.prod((*problem.input.shape[:2], *sizes)) * dtypes.opmath(problem.out.dtype).itemsize

    def run(self, problem: Convolution, input: Tensor, weight: Tensor) -> Tensor:
        dtype, taps, rank = dtypes.opmath(input.dtype), problem.taps, len(problem.taps)
        weight = fusion.stored(weight.to(dtype)).view(problem.geometry.groups, -1, *taps)
        windows = _windows(problem, input.to(dtype).contiguous()).squeeze(1)
        if dtype.is_complex:
            terms = windows.unsqueeze(1) * weight.view(*weight.shape, *[1] * (rank + 1))
            return reduced("sum", terms, tuple(range(2, rank + 2)), dtype, keepdim=False).movedim(2, 0).flatten(1, 2)
        sizes, steps = windows.shape[-rank:], windows.stride()[-rank:]
        if self.merges_rows:
            length = 1 + sum((size - 1) * step for size, step in zip(sizes, steps, strict=True))
            windows = windows.as_strided((*windows.shape[:-rank], length), (*windows.stride()[:-rank], 1))
        result = empty((len(input), *weight.shape[:2], *windows.shape[rank + 2 :]), dtype, input.device)
        if math.prod(taps) > depthwise.MOST_TAPS:
            fusion.launch(depthwise.slide_far, [result], windows, weight, work=windows.numel() // 4)
        else:
            fusion.launch(depthwise.slide, [result], windows, weight, work=windows.numel() // 4, taps=taps)
        if self.merges_rows:
            result = result.as_strided((*result.shape[:3], *sizes), (*result.stride()[:3], *steps))
        return result.flatten(1, 2)


class Im2col(Direct[Convolution]):
    name, kind = "im2col convolution", "fprop"

    def run(self, problem: Convolution, input: Tensor, weight: Tensor) -> Tensor:
        (groups, filters, _, k), out = problem.sizes, problem.out
        matrices = weight.reshape(groups, filters, k)
        result = uninitialised(packed(out.shape, dtypes.opmath(out.dtype), out.device))
        for index, columns in _im2col(problem, input):
            target = result[index]
            piece = matmul.multiply(matrices, columns, result.dtype).view(-1, len(target), *target.shape[2:])
            if target.shape == out.shape:
                return piece.transpose(0, 1)
            target.copy_(piece.transpose(0, 1))
        return result


class DgradAsFprop(Direct[Convolution]):
    """Without strides, dgrad is a convolution by the mirrored filters."""

    name, kind = "dgrad as fprop", "dgrad"

    def supports(self, problem: Convolution) -> bool:
        return max(problem.geometry.stride) == 1

    def run(self, problem: Convolution, gradient: Tensor, weight: Tensor) -> Tensor:
        return fprop(gradient, mirrored(problem, weight), problem.reversed())


class DgradByTaps(Direct[Convolution]):
    """col2im by one strided addition for each tap."""

    name, kind = "dgrad by taps", "dgrad"

    def run(self, problem: Convolution, gradient: Tensor, weight: Tensor) -> Tensor:
        geometry, (images, channels, *sizes) = problem.geometry, problem.input.shape
        spans = [(size - 1) * step + 1 for size, step in zip(gradient.shape[2:], geometry.stride, strict=True)]
        reached = [span + gap * (taps - 1) for span, gap, taps in zip(spans, geometry.dilation, problem.taps)]
        windows = window_gradients(problem, gradient, weight)
        canvas = windows.new_zeros((channels, images, *reached))
        for tap in itertools.product(*map(range, problem.taps)):
            starts = list(map(int.__mul__, tap, geometry.dilation))
            places = map(slice, starts, map(int.__add__, starts, spans), geometry.stride)
            canvas[:, :, *places].add_(windows[:, *tap])
        after = tuple(size + pad - reach for size, pad, reach in zip(sizes, geometry.before, reached, strict=True))
        return padded(canvas.transpose(0, 1), tuple(-pad for pad in geometry.before), after)


class Im2colWgrad(Direct[Convolution]):
    name, kind = "im2col wgrad", "wgrad"

    def run(self, problem: Convolution, input: Tensor, gradient: Tensor) -> Tensor:
        total = None
        for index, columns in _im2col(problem, input):
            piece = matmul.multiply(_by_group(gradient[index], len(columns)), columns.mT, problem.out.dtype)
            total = piece if total is None else total.add_(piece)
        assert total is not None
        return total.view(problem.out.shape)
