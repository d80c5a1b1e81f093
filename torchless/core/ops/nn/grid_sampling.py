"""Sample images at arbitrary places."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from torchless.core.autograd import forward
from torchless.core.autograd.graph import differentiating, record, record_jointly, tracking
from torchless.core.dispatch.batching import Batch, with_room_for
from torchless.core.dispatch.primitive import Function, primitive
from torchless.core.dispatch.state import active, intercepts, needs_steps
from torchless.core.dispatch.traits import autocast
from torchless.core.lazy import fusion
from torchless.core.ops.nn.common import along, differentiable_gradients, functional, ops, positions, widened
from torchless.core.primitives.checks import require_floats
from torchless.core.primitives.pointwise import elementwise
from torchless.core.tensor import Tensor, dtypes, empty, math_bits, viewed
from torchless.core.tensor.layout import Shape, image_pieces
from torchless.mappings.kernels.common import grid_points, neighbourhoods
from torchless.mappings.kernels.common.grid_points import Method
from torchless.mappings.math.interpolation import neighbour_weights

_CPU_SCRATCH, _GPU_SCRATCH = 1 << 18, 1 << 26  # values of all taps at a time
_SAMPLE_WORK = 8  # elementwise operations for one value


def _blend_each(call: Function, batch: Batch, *operands: Tensor) -> Tensor:
    return call(*(batch.whole(each).flatten(0, 1) for each in operands)).unflatten(0, (batch.size, len(operands[0])))


@primitive(forward=forward.bilinear, batching=_blend_each)
def _blend(planes: Tensor, weights: Tensor, places: Tensor) -> Tensor:
    """See `neighbourhoods.blend`."""
    result, taps = empty((*planes.shape[:2], places.shape[2]), planes.dtype, planes.device), places.shape[1]
    operands = map(fusion.stored, (planes, weights, places))
    fusion.launch(neighbourhoods.blend, [result], *operands, work=result.numel() * taps, taps=taps)
    return result


def _pieces(gradient: Tensor, places: Tensor) -> Iterator[tuple[tuple[slice, slice], Tensor]]:
    """Some images or channels, each with the index of all their taps."""
    index, limit = places.flatten(1)[:, None], _CPU_SCRATCH if places.is_cpu else _GPU_SCRATCH
    for piece in image_pieces(*gradient.shape[:2], index.shape[2], limit) if gradient.numel() else ():  # type: ignore[call-arg]
        yield piece, index[piece[0]].clamp(min=0).expand(-1, gradient[piece].shape[1], -1)


def _to_planes(gradient: Tensor, weights: Tensor, places: Tensor, shape: Shape) -> Tensor:
    total, is_inside = with_room_for(gradient.new_zeros(shape), weights), places >= 0
    for piece, index in _pieces(gradient, places):
        terms = (gradient[piece][:, :, None] * weights[piece[0], None]).where(is_inside[piece[0], None], 0)
        total[piece].scatter_add_(2, index, terms.flatten(2))
    return total


def _to_weights(gradient: Tensor, planes: Tensor, places: Tensor) -> Tensor:
    total = with_room_for(gradient.new_zeros(places.shape), planes, places)
    for piece, index in _pieces(gradient, places):
        values = planes[piece].gather(2, index).unflatten(2, places.shape[1:])
        total[piece[0]].add_((values * gradient[piece][:, :, None]).sum(1))
    return total.where(places >= 0, 0)


@_blend.backward
def _record_blend(result: Tensor, planes: Tensor, weights: Tensor, places: Tensor) -> None:
    rules = (planes, _to_planes, weights, places, planes._layout.shape), (weights, _to_weights, planes, places)
    record(result, "GridSampler", *rules)


def _grid_taps(grid: Tensor, length: int, method: Method) -> tuple[Tensor, Tensor]:
    """The neighbours along one dimension and their weights, as (images, taps, points). Those outside are at -1."""
    mode, padding_mode, align_corners, _ = method
    into_image = elementwise(grid_points.into_image, padding_mode=padding_mode, align_corners=align_corners)
    source = elementwise(grid_points.in_pixels, align_corners=align_corners)(grid, length)
    source = source if mode == "bicubic" else into_image(source, length)
    if mode == "nearest":
        coordinates = source.detach().round()
        weights = 1 + 0 * source.sign()  # so that the grid gets a gradient, of zero
    else:
        below = source.detach().floor()
        by_offset = neighbour_weights(source - below, mode == "bicubic")
        coordinates = below + (positions(len(by_offset), grid)[:, None] + min(by_offset))
        coordinates = into_image(coordinates, length) if mode == "bicubic" else coordinates
        weights = ops.cat([*by_offset.values()], 1)
    return coordinates.where((coordinates >= 0) & (coordinates < length), -1), weights


def _sampled_by_ops(method: Method, input: Tensor, grid: Tensor) -> Tensor:
    """For transforms, second derivatives and a GPU's gradients."""
    lengths = input.shape[2:]
    planes = widened(input).flatten(2)
    axes = widened(grid).flatten(1, -2).unsqueeze(1).unbind(-1)[::-1]  # the grid lists x first
    taps = [_grid_taps(axis, length, method) for axis, length in zip(axes, lengths)]
    index = dtypes.int32 if planes.shape[2] < 1 << 31 else dtypes.int64
    (places, weights), *others = ((coordinates.to(index), factors) for coordinates, factors in taps)
    for length, (coordinates, factors) in zip(lengths[1:], others):
        outer, inner = places[:, :, None], coordinates[:, None]
        places = (outer * length + inner).where(outer.minimum(inner) >= 0, -1).flatten(1, 2)
        weights = (weights[:, :, None] * factors[:, None]).flatten(1, 2)
    result = _blend(planes, weights, places)
    return result.reshape(*input.shape[:2], *grid.shape[1:-1]).to(input.dtype)


def _planes(images: Tensor) -> tuple[Tensor, list[int]]:
    """With their axes, as `grid_points` takes them."""
    layout = images._layout
    axes = [*zip(layout.shape[:1:-1], layout.strides[:1:-1], strict=True)]
    span = 1 + sum((length - 1) * stride for length, stride in axes)
    planes = layout.restrided((*layout.shape[:2], span), (*layout.strides[:2], 1))
    return viewed(fusion.stored(images), planes), [*itertools.chain(*axes)]


def _gradients(gradient: Tensor, wanted: list[bool], method: Method, input: Tensor, grid: Tensor) -> list[Any]:
    if (active and intercepts(gradient, input, grid)) or differentiating() or math_bits.found_in([gradient]):
        return differentiable_gradients(
            lambda *both: [_sampled_by_ops(method, *both)], [gradient], wanted, (input, grid)
        )
    launch = functools.partial(fusion.launch, work=gradient.numel() * _SAMPLE_WORK, method=method)
    gradient, points = fusion.stored(gradient.flatten(2)), fusion.stored(grid.flatten(1, -2))
    of_input = of_grid = None
    if wanted[0]:
        planes, axes = _planes(of_input := empty(input.shape, dtypes.opmath(input.dtype), input.device))
        launch(grid_points.to_planes, [planes], gradient, points, *axes)
    if wanted[1]:
        (planes, axes), of_grid = _planes(input), empty(grid.shape, grid.dtype, grid.device)
        launch(grid_points.to_grid, [of_grid.flatten(1, -2)], gradient, planes, points, *axes)
    return [of_input, of_grid]


@functional
@autocast(cpu="float32", gpu="widest")
def grid_sample(
    input: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Tensor:
    if mode not in ("bilinear", "nearest", "bicubic"):
        raise ValueError(f"grid_sample(): expected mode to be 'bilinear', 'nearest' or 'bicubic', but got: '{mode}'")
    if padding_mode not in ("zeros", "border", "reflection"):
        raise ValueError(
            f"grid_sample(): expected padding_mode to be 'zeros', 'border' or 'reflection', but got: '{padding_mode}'"
        )
    lengths = input.shape[2:]
    is_image = len(lengths) in ((2,) if mode == "bicubic" else (2, 3)) and 0 not in lengths
    if not is_image or grid.dim() != input.dim() or (len(grid), grid.shape[-1]) != (len(input), len(lengths)):
        raise RuntimeError(
            f"grid_sample(): {mode} sampling cannot take input {list(input.shape)} with grid {list(grid.shape)}"
        )
    if grid.dtype != input.dtype:
        raise RuntimeError(
            f"grid_sample(): expected input and grid to have the same dtype, but got {input.dtype} and {grid.dtype}"
        )
    require_floats("grid_sampler", input.dtype)
    operands, span = (input, grid), max(input._layout.span, input.numel())
    method = Method(mode, padding_mode, bool(align_corners), span >= 1 << 31)
    if (active and needs_steps(operands)) or math_bits.found_in(operands) or (tracking(*operands) and not input.is_cpu):
        return _sampled_by_ops(method, input, grid)
    result, (planes, axes) = empty((*input.shape[:2], *grid.shape[1:-1]), input.dtype, input.device), _planes(input)
    points, work = grid.detach().flatten(1, -2), result.numel() * _SAMPLE_WORK
    fusion.launch(grid_points.sample, [result.flatten(2)], planes, points, *axes, work=work, method=method)
    return record_jointly(result, "GridSampler", operands, _gradients, method, input, grid)


@functional
def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    batch, _, *lengths = size
    rank = len(lengths)
    if not theta.is_floating_point():
        raise ValueError(f"Expected theta to have floating point type, but got {theta.dtype}")
    if rank not in (2, 3):
        raise NotImplementedError(f"affine_grid only supports 4D and 5D sizes. Got size {size}.")
    if theta.shape[1:] != (rank, rank + 1) or min(size) <= 0:
        raise ValueError(
            f"Expected a positive size and theta of shape Nx{rank}x{rank + 1}. Got {size} and {theta.shape}."
        )
    if len(theta) != batch:
        raise RuntimeError(f"Expected theta to hold {batch} matrices, but got {len(theta)}")
    columns = widened(theta).reshape(batch, *[1] * rank, rank, rank + 1).unbind(-1)
    grid = columns[-1]
    for axis, length in enumerate(reversed(lengths)):
        reach = 1 if align_corners and length > 1 else 1 - 1 / length
        steps = ops.linspace(-reach, reach, length, dtype=grid.dtype, device=grid.device)
        grid = grid + along(steps, -2 - axis) * columns[axis]
    return grid.to(theta.dtype)
