"""Borders around a tensor's last dimensions: constant, reflected, replicated or circular, which also rolls."""

from __future__ import annotations

import itertools
from typing import Any

from torchless.core.autograd.forward import TangentOf, linear
from torchless.core.autograd.graph import record
from torchless.core.dispatch.batching import over_dims, over_leading_dims
from torchless.core.dispatch.primitive import Function, primitive
from torchless.core.lazy import fusion
from torchless.core.lazy.generating import filled, number_for
from torchless.core.primitives.pointwise import copied
from torchless.core.tensor import Tensor, memory_formats, strides, uninitialised, viewed
from torchless.core.tensor.layout import Layout, Shape
from torchless.core.tensor.shape_caches import shape_cache
from torchless.mappings.kernels.common import borders


def padded(input: Tensor, before: Shape, after: Shape, value: Any = 0) -> Tensor:
    """The last dimensions padded with a number, or cut where the padding is negative."""
    if min((0, *before, *after)) < 0:
        sizes = list(map(sum, zip(input.shape[-len(before) :], before, after, strict=True)))
        for dim, (first, last) in enumerate(zip(before, after, strict=True), -len(before)):
            length = max(input.shape[dim] + min(first, 0) + min(last, 0), 0)
            input = input.narrow(dim, max(-first, 0) if length else 0, length)
        before = tuple(min(max(first, 0), size) for first, size in zip(before, sizes, strict=True))
        after = tuple(size - first - inner for size, first, inner in zip(sizes, before, input.shape[-len(before) :]))
    return bordered(input, before, after, "constant", value)


@shape_cache
def _layouts(input: Layout, before: Shape, after: Shape, mode: str) -> tuple[Layout, Layout, Layout, Shape]:
    """The result; it and the input in the order of its memory; and what comes before each dimension, from the first
    that has a border.
    """
    first = len(input.shape) - len(before)
    shape = (*input.shape[:first], *map(sum, zip(input.shape[first:], before, after, strict=True)))
    result = memory_formats.in_format(shape, input.dtype, input.device, memory_formats.suggested(input))
    order = tuple(result.order())
    out, source = (strides.replaced(strides.permuted(layout, order), 0, 0, (1, 0)) for layout in (result, input))
    plain = len(list(itertools.takewhile(lambda dim: shape[dim] == input.shape[dim], order[:-1])))
    margins = tuple(before[dim - first] if dim >= first else 0 for dim in order[plain:])
    pixel, step = source.shape[-1], source.strides[-1]
    if mode == "constant" and len(margins) > 1 and out.shape[-1] == pixel and source.strides[-2] == pixel * step:
        # Channels that come last join the row, which is then long enough for vectors.
        out, source = (
            strides.replaced(each, len(each.shape) - 2, 2, (each.shape[-2] * pixel, each.strides[-1]))
            for each in (out, source)
        )
        margins = (*margins[:-2], margins[-2] * pixel)
    return result, out, source, margins


def _in_aten(input: Tensor, before: Shape, after: Shape, mode: str, value: Any) -> Any:
    widths = [width for pair in zip(before[::-1], after[::-1], strict=True) for width in pair]
    return ("constant_pad_nd", (input, widths, value), {}) if mode == "constant" else None


def _tangent(call: Function, tangent_of: TangentOf, result: Tensor, input: Tensor, *border: Any) -> Any:
    return None if (tangent := tangent_of(input)) is None else call(tangent, *border[:-1], 0)


@primitive(spelling=_in_aten, forward=_tangent, batching=over_leading_dims)
def bordered(input: Tensor, before: Shape, after: Shape, mode: str, value: Any) -> Tensor:
    """No border is negative, or wider than what it repeats. The result keeps `channels_last`."""
    layout, out, source, margins = _layouts(input._layout, before, after, mode)
    if not input._layout.numel:
        return filled(value, layout)
    if layout.shape == input._layout.shape:
        return copied(input, layout)
    return _shifted(input, layout, out, source, margins, mode, value)


def _shifted(
    input: Tensor, layout: Layout, out: Layout, source: Layout, margins: Shape, mode: str, value: Any
) -> Tensor:
    result, batch = uninitialised(layout), len(out.shape) - len(margins)
    padded, filling = viewed(input, source), number_for(value, layout.dtype)
    fusion.launch(borders.pad, [viewed(result, out)], padded, filling, *margins, batch=batch, mode=mode)
    return result


@shape_cache
def _rolling(input: Layout, dims: Shape, shifts: Shape) -> tuple[Layout, Layout, Layout, Shape]:
    """As `_layouts`. Dimensions that stay join the one before them where strides allow, which makes long rows."""
    result = input
    for dim, shift in zip(dims, shifts, strict=True):  # PyTorch's format is that of joining two parts, each time
        moved = shift % input.shape[dim]
        first, second = (
            memory_formats.suggested(strides.resized(result, dim, size)) for size in (moved, input.shape[dim] - moved)
        )
        result = memory_formats.in_format(input.shape, input.dtype, input.device, first if first is second else None)
    axes = [(1, 0, 0, 0)]  # each one's size, both strides and shift
    for dim in result.order():
        size, stride = input.shape[dim], input.strides[dim]
        shift = sum(each for at, each in zip(dims, shifts, strict=True) if at == dim) % size
        if size > 1 and not shift and len(axes) > 1 and axes[-1][2] == size * stride:
            outer_size, *_, outer_shift = axes.pop()
            size, shift = outer_size * size, outer_shift * size
        if size > 1:
            axes.append((size, result.strides[dim], stride, shift))
    shape, out, source, margins = zip(*axes, *[(1, 0, 0, 0)] * (len(axes) == 1), strict=True)
    batch = next((at for at, margin in enumerate(margins) if margin), len(margins) - 1)
    return result, result.restrided(shape, out), input.restrided(shape, source), margins[batch:]


def _record_roll(result: Tensor, input: Tensor, dims: Shape, shifts: Shape) -> None:
    record(result, "Roll", (input, rolled, dims, tuple(-shift for shift in shifts)))


@primitive(
    spelling=lambda input, dims, shifts: ("roll", (input, shifts, dims), {}),
    backward=_record_roll,
    forward=linear,
    batching=over_dims,
)
def rolled(input: Tensor, dims: Shape, shifts: Shape) -> Tensor:
    """`input` is not empty."""
    return _shifted(input, *_rolling(input._layout, dims, shifts), "circular", 0)


def _adjoint(gradient: Tensor, before: Shape, after: Shape, mode: str) -> Tensor:
    """Each part of the border is added to what it repeats."""
    choices = []
    for size, first, last in zip(gradient.shape[gradient.ndim - len(before) :], before, after, strict=True):
        length = size - first - last
        sources = {
            "reflect": (slice(1, first + 1), slice(length - 1 - last, length - 1)),
            "replicate": (slice(0, 1), slice(length - 1, length)),
            "circular": (slice(length - first, length), slice(0, last)),
        }.get(mode, ())
        sides = zip((slice(0, first), slice(size - last, size)), sources)
        present = [(part, source) for part, source in sides if part.start < part.stop]
        choices.append([(slice(first, size - last), slice(None)), *present])
    middle, *others = itertools.product(*choices)
    format = memory_formats.suggested(gradient._layout)
    result = gradient[..., *(part for part, _ in middle)].clone(memory_format=format)
    for region in others:
        part, source = zip(*region, strict=True)
        dims = [dim for dim, span in enumerate(source, -len(source)) if span != slice(None)]
        values = gradient[..., *part]
        values = values.flip(dims) if mode == "reflect" else values.sum(dims, True) if mode == "replicate" else values
        result[..., *source].add_(values)
    return result


@bordered.backward
def _record_border(result: Tensor, input: Tensor, before: Shape, after: Shape, mode: str, value: Any) -> None:
    record(result, "ConstantPadNd" if mode == "constant" else "Pad", (input, _adjoint, before, after, mode))
