"""Resize images."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchless.core.dispatch.state import active, intercepts
from torchless.core.dispatch.traits import autocast
from torchless.core.lazy.observing import warn
from torchless.core.ops.nn.common import F, functional, in_format_of
from torchless.core.ops.nn.pooling import adaptive_avg_pool
from torchless.core.primitives.checks import require_floats
from torchless.core.routes import bands
from torchless.core.routes.bands import Band
from torchless.core.routes.problems import Resampling
from torchless.core.routes.selection import cached_route
from torchless.core.tensor import Tensor, dtypes, memory_formats
from torchless.mappings.math.interpolation import keys_cubic, neighbour_weights

SMOOTH_RANKS = {"linear": 1, "bilinear": 2, "trilinear": 3, "bicubic": 2, "lanczos": 2}
FILTER_RADII = {"bilinear": 1, "bicubic": 2, "lanczos": 3}
Taps = tuple[np.ndarray, np.ndarray]  # source coordinates and their weights, each as (output, tap)


def _step(length: int, size: int, scale: float | None, align_corners: bool, real: Any) -> Any:
    """The distance between two outputs, in inputs."""
    if align_corners:
        return real(length - 1) / real(size - 1) if size > 1 else real(0)
    return real(1 / scale) if scale else real(length) / real(size)


@functools.lru_cache(32)
def _nearest_band(length: int, size: int, scale: float | None, exact: bool) -> Band:
    step = _step(length, size, scale, False, np.float32)
    if not exact and size in (length, 2 * length):
        step = np.float32(length / size)
    starts = np.minimum(((np.arange(size, dtype=np.float32) + 0.5 * exact) * step).astype(np.int64), length - 1)
    return Band(length, starts, np.ones_like(starts))


def _point_taps(length: int, size: int, step: Any, cubic: bool, align_corners: bool) -> Taps:
    outputs = np.arange(size, dtype=np.float64)
    source = (outputs * step if align_corners else (outputs + 0.5) * step - 0.5).astype(step.dtype)
    source = source if cubic else source.clip(min=0)
    below = np.minimum(np.floor(source), length - 1)
    weights = neighbour_weights((source - below).clip(0, 1), cubic)
    return (below.astype(np.int64)[:, None] + list(weights)).clip(0, length - 1), np.stack(list(weights.values()), 1)


def _filter_band(length: int, size: int, step: Any, mode: str) -> Band:
    """Pillow's resampling: when shrinking, the filter widens to cover every input."""
    stretch = max(step, 1)
    support = FILTER_RADII[mode] * stretch
    centres = (np.arange(size, dtype=step.dtype) + 0.5) * step
    ends = np.minimum((centres + support + 0.5).astype(np.int64), length)
    starts = np.maximum((centres - support + 0.5).astype(np.int64), 0)
    coordinates = starts + np.arange(2 * math.ceil(support) + 1)[:, None]  # numpy is quicker along long rows
    distance = np.abs((coordinates - centres + 0.5) / stretch)
    if mode == "bicubic":
        weights = np.where(distance < 1, *keys_cubic(distance, -0.5))
    else:
        weights = 1 - distance if mode == "bilinear" else np.sinc(distance) * np.sinc(distance / 3)
    weights *= (coordinates < ends) & (distance < FILTER_RADII[mode])
    totals = weights.sum(0)
    totals[totals == 0] = 1
    starts = np.minimum(starts, ends - 1)
    counts = np.minimum(ends - starts, len(weights))
    return Band(length, starts, counts, (weights / totals).astype(step.dtype, copy=False).T)


@functools.lru_cache(32)
def _smooth_band(
    length: int, size: int, scale: float | None, real: Any, mode: str, align_corners: bool, antialias: bool
) -> Band | None:
    if length == size and (mode != "bicubic" or antialias or scale in (None, 1)):
        return None
    step = _step(length, size, scale, align_corners, real)
    if antialias:
        return _filter_band(length, size, step, mode)
    return bands.weighted(length, *_point_taps(length, size, step, mode == "bicubic", align_corners))


@functools.lru_cache(512)  # random crops come in many sizes
def _byte_band(length: int, size: int, scale: float | None, *method: Any) -> bands.FixedPoint:
    band = _smooth_band(length, size, scale, np.float64, *method)
    return bands.in_fixed_point(band or bands.weighted(length, np.arange(size)[:, None], np.ones((size, 1))))


def _resized_bytes(input: Tensor, sizes: Sequence[int], each: Sequence[bands.FixedPoint]) -> Tensor:
    if len(each) == 2 and input.numel() and not (active and intercepts(input)):
        layout = input._layout
        shape, format = (*layout.shape[:2], *sizes), memory_formats.suggested(layout)
        taps, starts = max(each[0].band.taps, each[1].band.taps, 4), each[1].band.starts
        step = max(int(starts[-1] - starts[0] + taps) // max(len(starts) - 1, 1), 1)
        out = memory_formats.in_format(shape, layout.dtype, layout.device, format)
        problem = Resampling(out, 1 << taps.bit_length(), 1 << step.bit_length())
        if route := cached_route(problem):
            return route(input, *each[::-1])
    for later_dims, (band, bits) in enumerate(reversed(each)):
        total = bands.summed(input.int(), [band, *[None] * later_dims])
        input = ((total + (1 << bits - 1)) >> bits).clamp(0, 255).to(dtypes.uint8)
    return input


def output_sizes(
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


def check_mode(rank: int, mode: str, align_corners: bool | None, antialias: bool) -> None:
    smooth = mode in SMOOTH_RANKS
    if not smooth and align_corners is not None:
        raise ValueError(
            f"align_corners option can only be set with the interpolating modes: {' | '.join(SMOOTH_RANKS)}"
        )
    if antialias and (mode not in FILTER_RADII or rank != 2):
        raise ValueError(
            f"Anti-alias option is restricted to {', '.join(FILTER_RADII)} modes and requires a 4-D tensor"
        )
    if mode == "lanczos" and (align_corners or not antialias):
        raise ValueError("Lanczos mode requires antialias=True and align_corners=False")
    if not (rank == SMOOTH_RANKS[mode] if smooth else mode in ("nearest", "nearest-exact", "area") and 1 <= rank <= 3):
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
    sizes, scales = output_sizes(input.shape[2:], size, scale_factor, recompute_scale_factor)
    check_mode(len(sizes), mode, align_corners, antialias)
    if mode == "area":
        return adaptive_avg_pool(len(sizes), input, sizes)
    return resized(input, sizes, scales, mode, bool(align_corners), bool(antialias))


def resized(
    input: Tensor, sizes: Sequence[int], scales: Any, mode: str, align_corners: bool, antialias: bool
) -> Tensor:
    if min(*input.shape[1:], *sizes) <= 0:
        raise RuntimeError(f"Input and output sizes should be greater than 0, but got {list(input.shape)} and {sizes}")
    if input.dtype != dtypes.uint8:
        require_floats(f"upsample_{mode}", input.dtype)
    axes = list(zip(input.shape[2:], sizes, scales))
    if mode not in SMOOTH_RANKS:
        nearest = [_nearest_band(*axis, mode == "nearest-exact") for axis in axes]
        return in_format_of(input, bands.summed(input, nearest))
    if input.dtype is dtypes.uint8:
        fixed = [_byte_band(*axis, mode, align_corners, antialias) for axis in axes]
        return in_format_of(input, _resized_bytes(input, sizes, fixed))
    real = np.float32 if dtypes.opmath(input.dtype) is dtypes.float32 else np.float64
    each = [_smooth_band(*axis, real, mode, align_corners, antialias) for axis in axes]
    return in_format_of(input, bands.summed(input, each) if any(each) else input.clone())


@functional
@autocast(gpu="float32")
def upsample(
    input: Tensor, size: Any = None, scale_factor: Any = None, mode: str = "nearest", align_corners: bool | None = None
) -> Tensor:
    warn("`nn.functional.upsample` is deprecated. Use `nn.functional.interpolate` instead.", stacklevel=2)
    return F.interpolate(input, size, scale_factor, mode, align_corners)


@functional
@autocast(gpu="float32")
def upsample_nearest(input: Tensor, size: Any = None, scale_factor: Any = None) -> Tensor:
    return upsample(input, size, scale_factor, "nearest")


@functional
@autocast(gpu="float32")
def upsample_bilinear(input: Tensor, size: Any = None, scale_factor: Any = None) -> Tensor:
    return upsample(input, size, scale_factor, "bilinear", align_corners=True)
