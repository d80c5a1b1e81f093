"""Resize images, and sample them at arbitrary places."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchless.core.dispatch.traits import autocast
from torchless.core.ops.nn.common import along, functional, in_format_of, ops, widened
from torchless.core.ops.nn.pooling import adaptive_avg_pool
from torchless.core.primitives.checks import require_floats
from torchless.core.primitives.transfer import from_array
from torchless.core.tensor import Tensor, dtypes

_SMOOTH_RANKS = {"linear": 1, "bilinear": 2, "trilinear": 3, "bicubic": 2, "lanczos": 2}
_FILTER_RADII = {"bilinear": 1, "bicubic": 2, "lanczos": 3}
_MAX_UNROLLED_TAPS = 4
Taps = tuple[np.ndarray, np.ndarray]  # source coordinates and their weights, each as (output, tap)


def _cubic(distance: Any, a: float) -> tuple[Any, Any]:
    """Keys' cubic kernel, for distances up to 1 and for those from 1 to 2."""
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1, (
        (a * distance - 5 * a) * distance + 8 * a
    ) * distance - 4 * a


def _neighbour_weights(fraction: Any, cubic: bool) -> dict[int, Any]:
    """Weights by offset from the whole coordinate below."""
    if not cubic:
        return {0: 1 - fraction, 1: fraction}
    return {
        offset: _cubic(offset - fraction if offset > 0 else fraction - offset, -0.75)[offset in (-1, 2)]
        for offset in (-1, 0, 1, 2)
    }


def _step(length: int, size: int, scale: float | None, align_corners: bool, real: Any) -> Any:
    """The distance between two outputs, in inputs."""
    if align_corners:
        return real(length - 1) / real(size - 1) if size > 1 else real(0)
    return real(1 / scale) if scale else real(length) / real(size)


def _nearest_coordinates(length: int, size: int, scale: float | None, exact: bool) -> np.ndarray:
    step = _step(length, size, scale, False, np.float32)
    if not exact and size in (length, 2 * length):
        step = np.float32(length / size)
    return np.minimum(((np.arange(size, dtype=np.float32) + 0.5 * exact) * step).astype(np.int64), length - 1)


def _nearest(input: Tensor, sizes: list[int], scales: Sequence[float | None], exact: bool) -> Tensor:
    for dim in reversed(range(2, input.dim())):
        length, size = input.shape[dim], sizes[dim - 2]
        table = _nearest_coordinates(length, size, scales[dim - 2], exact)
        # Repeating whole rows is a plain copy. Within a row the runs are too short, and a look-up is faster.
        if dim < input.dim() - 1 and np.array_equal(table, np.arange(length).repeat(size // length)):
            repeated = input.unsqueeze(dim + 1).expand(*input.shape[: dim + 1], size // length, *input.shape[dim + 1 :])
            input = repeated.flatten(dim, dim + 1).contiguous()
        else:
            input = input.index_select(dim, from_array(table, device=input.device))
    return input


def _point_taps(length: int, size: int, step: Any, cubic: bool, align_corners: bool) -> Taps:
    outputs = np.arange(size, dtype=np.float64)
    source = (outputs * step if align_corners else (outputs + 0.5) * step - 0.5).astype(step.dtype)
    source = source if cubic else source.clip(min=0)
    below = np.minimum(np.floor(source), length - 1)
    weights = _neighbour_weights((source - below).clip(0, 1), cubic)
    return (below.astype(np.int64)[:, None] + list(weights)).clip(0, length - 1), np.stack(list(weights.values()), 1)


def _filter_taps(length: int, size: int, step: Any, mode: str) -> Taps:
    """Pillow's resampling: when shrinking, the filter widens to cover every input."""
    stretch = max(step, 1)
    support = _FILTER_RADII[mode] * stretch
    centres = (np.arange(size, dtype=step.dtype)[:, None] + 0.5) * step
    ends = (centres + support + 0.5).astype(np.int64).clip(max=length)
    coordinates = (centres - support + 0.5).astype(np.int64).clip(min=0) + np.arange(2 * math.ceil(support) + 1)
    distance = np.abs((coordinates - centres + 0.5) / stretch)
    if mode == "bicubic":
        weights = np.where(distance < 1, *_cubic(distance, -0.5))
    else:
        weights = 1 - distance if mode == "bilinear" else np.sinc(distance) * np.sinc(distance / 3)
    weights = weights * ((coordinates < ends) & (distance < _FILTER_RADII[mode]))
    totals = weights.sum(1, keepdims=True)
    return np.minimum(coordinates, ends - 1), (weights / np.where(totals == 0, 1, totals)).astype(step.dtype)


def _weighted_sum(input: Tensor, dim: int, taps: Taps) -> Tensor:
    coordinates, weights = (from_array(table.T, device=input.device) for table in taps)
    if len(coordinates) > _MAX_UNROLLED_TAPS:
        gathered = input.index_select(dim, coordinates.flatten()).unflatten(dim, coordinates.shape)
        return (gathered * along(weights, dim)).sum(dim - 1, dtype=weights.dtype)
    terms = (input.index_select(dim, where) * along(weight, dim) for where, weight in zip(coordinates, weights))
    return functools.reduce(ops.add, terms)


def _weighted_bytes(input: Tensor, dim: int, taps: Taps) -> Tensor:
    """`_weighted_sum` in the 16-bit fixed point that PyTorch uses for uint8 images."""
    coordinates, weights = taps
    for tap in range(1, weights.shape[1]):  # taps that the border has made one are rounded as one
        moved = weights[:, tap - 1] * (coordinates[:, tap] == coordinates[:, tap - 1])
        weights[:, tap] += moved
        weights[:, tap - 1] -= moved
    bits = next((bits for bits in range(22) if int(weights.max() * 2 ** (bits + 1) + 0.5) >= 2**15), 22)
    fixed = np.trunc(weights * 2**bits + np.copysign(0.5, weights)).astype(np.int32)
    return ((_weighted_sum(input, dim, (coordinates, fixed)) + (1 << bits - 1)) >> bits).clamp(0, 255).to(dtypes.uint8)


def _output_sizes(
    lengths: Sequence[int], size: Any, scale_factor: Any, recompute: bool | None
) -> tuple[list[int], Sequence[float | None]]:
    if (size is None) == (scale_factor is None):
        raise ValueError("exactly one of size or scale_factor should be defined")
    given = scale_factor if size is None else size
    values = given if isinstance(given, tuple | list) else [given] * len(lengths)
    if len(values) != len(lengths):
        raise ValueError(f"Input has spatial dimensions {list(lengths)}, which do not match the requested {given}.")
    unscaled = [None] * len(lengths)
    if size is None:
        scales = [float(scale) for scale in values]
        return [math.floor(length * scale) for length, scale in zip(lengths, scales)], unscaled if recompute else scales
    if recompute:
        raise ValueError("recompute_scale_factor is not meaningful with an explicit size.")
    return [operator.index(value) for value in values], unscaled


def _check_mode(rank: int, mode: str, align_corners: bool | None, antialias: bool) -> None:
    smooth = mode in _SMOOTH_RANKS
    if not smooth and align_corners is not None:
        raise ValueError(
            f"align_corners option can only be set with the interpolating modes: {' | '.join(_SMOOTH_RANKS)}"
        )
    if antialias and (mode not in _FILTER_RADII or rank != 2):
        raise ValueError(
            f"Anti-alias option is restricted to {', '.join(_FILTER_RADII)} modes and requires a 4-D tensor"
        )
    if mode == "lanczos" and (align_corners or not antialias):
        raise ValueError("Lanczos mode requires antialias=True and align_corners=False")
    if not (rank == _SMOOTH_RANKS[mode] if smooth else mode in ("nearest", "nearest-exact", "area") and 1 <= rank <= 3):
        raise NotImplementedError(f"Input Error: got {rank + 2}D input, which mode {mode} does not support")


@functional
@autocast(gpu="float32")
def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    lengths = input.shape[2:]
    sizes, scales = _output_sizes(lengths, size, scale_factor, recompute_scale_factor)
    _check_mode(len(lengths), mode, align_corners, antialias)
    if mode == "area":
        return adaptive_avg_pool(len(sizes), input, sizes)
    if min(*input.shape[1:], *sizes) <= 0:
        raise RuntimeError(f"Input and output sizes should be greater than 0, but got {list(input.shape)} and {sizes}")
    if input.dtype != dtypes.uint8:
        require_floats(f"upsample_{mode}", input.dtype)
    if mode not in _SMOOTH_RANKS:
        return in_format_of(input, _nearest(input, sizes, scales, exact=mode == "nearest-exact"))
    result = widened(input)
    real, combine = (
        np.float32 if result.dtype == dtypes.float32 else np.float64,
        _weighted_sum if result.is_floating_point() else _weighted_bytes,
    )
    for dim, (length, count, scale) in reversed(list(enumerate(zip(lengths, sizes, scales), -len(sizes)))):
        if length == count and (mode != "bicubic" or antialias or scale in (None, 1)):
            continue
        step = _step(length, count, scale, bool(align_corners), real)
        taps = (
            _filter_taps(length, count, step, mode)
            if antialias
            else _point_taps(length, count, step, mode == "bicubic", bool(align_corners))
        )
        result = combine(result, dim, taps)
    return in_format_of(input, result.to(input.dtype, copy=result is input))


@functional
@autocast(gpu="float32")
def upsample(
    input: Tensor, size: Any = None, scale_factor: Any = None, mode: str = "nearest", align_corners: bool | None = None
) -> Tensor:
    warnings.warn("`nn.functional.upsample` is deprecated. Use `nn.functional.interpolate` instead.", stacklevel=2)
    return interpolate(input, size, scale_factor, mode, align_corners)


@functional
@autocast(gpu="float32")
def upsample_nearest(input: Tensor, size: Any = None, scale_factor: Any = None) -> Tensor:
    return upsample(input, size, scale_factor, "nearest")


@functional
@autocast(gpu="float32")
def upsample_bilinear(input: Tensor, size: Any = None, scale_factor: Any = None) -> Tensor:
    return upsample(input, size, scale_factor, "bilinear", align_corners=True)


def _fold_into_image(coordinate: Tensor, length: int, padding_mode: str, align_corners: bool) -> Tensor:
    if padding_mode == "zeros":
        return coordinate
    if padding_mode == "reflection" and length > 1:
        low, span = (0, length - 1) if align_corners else (-0.5, length)
        phase = (coordinate - low).abs() % (2 * span)
        coordinate = phase.minimum(2 * span - phase) + low
    # Not `clamp`, whose gradient passes at the very border.
    return coordinate.where(coordinate > 0, 0).masked_fill(coordinate >= length - 1, length - 1)


def _grid_taps(
    grid: Tensor, length: int, mode: str, padding_mode: str, align_corners: bool
) -> list[tuple[Tensor, Tensor, Any]]:
    """For each neighbour along one dimension: its coordinate, whether it lies in the image, and its weight."""
    fold = functools.partial(_fold_into_image, length=length, padding_mode=padding_mode, align_corners=align_corners)
    source = (grid + 1) * ((length - 1) / 2) if align_corners else (grid + 1) * (length / 2) - 0.5
    source = source if mode == "bicubic" else fold(source)
    if mode == "nearest":
        neighbours = [(source.detach().round(), 1 + 0 * source.sign())]  # so that the grid gets a gradient, of zero
    else:
        below = source.detach().floor()
        neighbours = [
            (below + offset, weight) for offset, weight in _neighbour_weights(source - below, mode == "bicubic").items()
        ]
    taps = []
    for coordinate, weight in neighbours:
        coordinate = fold(coordinate) if mode == "bicubic" else coordinate
        inside = (coordinate >= 0) & (coordinate < length)
        taps.append((coordinate.where(inside, 0).long(), inside, weight))
    return taps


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
    ranks = (2,) if mode == "bicubic" else (2, 3)
    if (
        len(lengths) not in ranks
        or 0 in lengths
        or grid.dim() != input.dim()
        or (len(grid), grid.shape[-1]) != (len(input), len(lengths))
    ):
        raise RuntimeError(
            f"grid_sample(): {mode} sampling cannot take input {list(input.shape)} with grid {list(grid.shape)}"
        )
    if grid.dtype != input.dtype:
        raise RuntimeError(
            f"grid_sample(): expected input and grid to have the same dtype, but got {input.dtype} and {grid.dtype}"
        )
    require_floats("grid_sampler", input.dtype)
    planes = widened(input).flatten(2)
    axes = widened(grid).flatten(1, -2).unsqueeze(1).unbind(-1)[::-1]  # the grid lists x first
    taps = [_grid_taps(axis, length, mode, padding_mode, bool(align_corners)) for axis, length in zip(axes, lengths)]
    result: Any = 0
    for (index, inside, weight), *others in itertools.product(*taps):
        for length, (coordinate, also_inside, factor) in zip(lengths[1:], others):
            index, inside, weight = index * length + coordinate, inside & also_inside, weight * factor
        result = result + planes.gather(2, index.expand(-1, input.shape[1], -1)).where(inside, 0) * weight
    return result.reshape(*input.shape[:2], *grid.shape[1:-1]).to(input.dtype)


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
