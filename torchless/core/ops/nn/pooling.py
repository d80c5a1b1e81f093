"""Maximum, average and power pooling: with a sliding window, to a chosen size, or over random windows."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchless.core.autograd.graph import differentiated
from torchless.core.dispatch.traits import autocast
from torchless.core.forms.registry import op
from torchless.core.ops.nn.common import F, Size, along, in_format_of, ops, positions, spatial_shape, widened
from torchless.core.primitives.checks import per_dim
from torchless.core.primitives.transfer import from_array
from torchless.core.routes import bands
from torchless.core.routes.bands import Band
from torchless.core.tensor import Tensor, dtypes


class Window(NamedTuple):
    """How a window slides along one dimension."""

    length: int
    width: int
    stride: int
    padding: int
    dilation: int
    ceil_mode: bool

    @property
    def span(self) -> int:
        return self.dilation * (self.width - 1) + 1

    @property
    def steps(self) -> int:
        room = self.length + 2 * self.padding - self.span
        if not self.ceil_mode:
            return room // self.stride + 1
        steps = -(-room // self.stride) + 1
        return steps - ((steps - 1) * self.stride >= self.length + self.padding)  # none starts in the end's padding


@functools.lru_cache(64)
def _band(window: Window) -> Band:
    """The part of each window that lies in the input, and not in the padding."""
    starts = np.arange(window.steps) * window.stride - window.padding
    first = (-(starts // window.dilation)).clip(min=0)
    end = ((window.length - 1 - starts) // window.dilation + 1).clip(max=window.width)
    return Band(window.length, starts + first * window.dilation, (end - first).clip(min=0), gap=window.dilation)


def _windows(name: str, input: Tensor, rank: int, ceil_mode: bool, *settings: Size | None) -> list[Window]:
    given = dict(zip(("kernel_size", "stride", "padding", "dilation"), settings, strict=True))
    given["stride"] = given["kernel_size"] if given["stride"] in (None, (), []) else given["stride"]
    sizes = [per_dim(value, rank, key) for key, value in given.items()]
    windows = [Window._make((*each, ceil_mode)) for each in zip(spatial_shape(input, rank, name), *sizes)]
    for window in windows:
        if min(window.width, window.stride, window.dilation) <= 0:
            raise RuntimeError(f"{name}: kernel_size, stride and dilation must be greater than zero, but got {given}")
        if not 0 <= window.padding <= window.width // 2:
            raise RuntimeError(f"{name}: pad must be non-negative and at most half of the kernel size, but got {given}")
        if window.steps <= 0:
            raise RuntimeError(f"{name}: Output size is too small for an input of size {list(input.shape)}")
    return windows


def _maxima(
    input: Tensor, bounds: Sequence[Sequence[Tensor]], gaps: Sequence[int], widths: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """The first maximum of each window, and its index in the plane.

    For each dimension, `bounds` has where the windows start and their counts of taps, as (..., window).
    """
    rank = len(bounds)
    tables = (
        each.view(*each.shape[:-1], *[1] * dim, each.shape[-1], *[1] * (rank - 1 - dim))
        for dim, pair in enumerate(bounds)
        for each in pair
    )
    indices = bands.first_maxima(input.detach(), tuple(gaps), tuple(widths), *tables)
    if indices.ndim == rank + 2 and not indices.is_contiguous():  # channels stay last, in the gradient too
        pixels, places = input.movedim(1, -1), indices.movedim(1, -1)
        values = pixels.flatten(1, rank).gather(1, places.flatten(1, rank)).reshape(places.shape).movedim(-1, 1)
    else:
        values = input.flatten(-rank).gather(-1, indices.flatten(-rank)).reshape(indices.shape)
    return in_format_of(input, values), in_format_of(input, indices)


def _maxima_of_bands(input: Tensor, each: Sequence[Band], return_indices: bool) -> Any:
    if not return_indices and not differentiated(input):  # the whole gradient goes to the first of equal maxima
        return in_format_of(input, bands.maxima(input, each))
    bounds = [from_array(band.bounds, None, input.device).unbind() for band in each]
    widths = [band.taps for band in each] if all(band.counts.all() for band in each) else []
    values, indices = _maxima(input, bounds, [band.gap for band in each], widths)
    return (values, indices) if return_indices else values


def _means(input: Tensor, each: Sequence[Band], counts: Sequence[np.ndarray]) -> Tensor:
    """The divisor is the product of a count for each dimension."""
    is_uniform = all(count.size and count.min() == count.max() for count in counts)
    if is_uniform and input.is_floating_point():
        return in_format_of(input, bands.summed(input, each, float(math.prod(int(count[0]) for count in counts))))
    factors = (along(from_array(count, None, input.device), dim) for dim, count in enumerate(counts, -len(counts)))
    total, rounding = bands.summed(widened(input), each), None if input.is_floating_point() else "trunc"
    return in_format_of(input, total.div(math.prod(factors), rounding_mode=rounding).to(input.dtype))


def max_pool(
    rank: int,
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    windows = _windows(f"max_pool{rank}d", input, rank, ceil_mode, kernel_size, stride, padding, dilation)
    if input.dtype is dtypes.bool or input.is_complex():
        raise NotImplementedError(f"\"max_pool{rank}d\" not implemented for '{input.dtype._label}'")
    return _maxima_of_bands(input, list(map(_band, windows)), return_indices)


def avg_pool(
    rank: int,
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    windows = _windows(f"avg_pool{rank}d", input, rank, ceil_mode, kernel_size, stride, padding, 1)
    if divisor_override == 0:
        raise RuntimeError("divisor must be not zero")
    if rank == 3 and any(window.length < window.width for window in windows):
        raise RuntimeError(f"input image {list(input.shape[-3:])} smaller than kernel size {kernel_size}")
    counts = [_counts(each, count_include_pad) for each in windows]
    return _means(input, list(map(_band, windows)), [np.array([divisor_override])] if divisor_override else counts)


@functools.lru_cache(64)
def _counts(window: Window, with_padding: bool) -> np.ndarray:
    starts, margin = np.arange(window.steps) * window.stride - window.padding, window.padding * with_padding
    return (starts + window.width).clip(max=window.length + margin) - starts.clip(min=-margin)


def lp_pool(
    rank: int, input: Tensor, norm_type: float, kernel_size: Size, stride: Size | None = None, ceil_mode: bool = False
) -> Tensor:
    if norm_type == 0:
        raise ValueError(f"norm_type must be a non-zero value, but got {norm_type}")
    if math.isinf(norm_type):
        sign = math.copysign(1, norm_type)
        return sign * getattr(F, f"max_pool{rank}d")(sign * input.abs(), kernel_size, stride, ceil_mode=ceil_mode)
    mean = getattr(F, f"avg_pool{rank}d")(input**norm_type, kernel_size, stride, ceil_mode=ceil_mode)
    # Masking zeros keeps the root's infinite slope there out of the gradient.
    return (mean.masked_fill(mean == 0, 0) * math.prod(per_dim(kernel_size, rank, "kernel_size"))) ** (1 / norm_type)


def adaptive_sizes(name: str, input: Tensor, rank: int, output_size: Any) -> list[tuple[int, int]]:
    """The input's and the output's size in each pooled dimension."""
    sizes = output_size if isinstance(output_size, tuple | list) else [output_size] * rank
    if len(sizes) != rank:
        raise RuntimeError(f"{name}: output_size must have {rank} elements, but got {output_size}")
    if input.dim() <= rank and rank > 1 and isinstance(output_size, tuple | list):
        raise ValueError(f"Input dimension should be at least {rank + 1}")
    whole_plane = name.startswith("adaptive_avg") and input.dim() >= rank and all(size == 1 for size in sizes)
    lengths = input.shape[-rank:] if whole_plane else spatial_shape(input, rank, name)
    if any(size is not None and size < 0 for size in sizes):
        raise RuntimeError(f"{name}: elements of output_size must be greater than or equal to 0, but got {output_size}")
    return [(length, length if size is None else size) for length, size in zip(lengths, sizes)]


@functools.lru_cache(64)
def _adaptive_band(length: int, steps: int) -> Band:
    edges = np.arange(steps + 1) * length
    starts = edges[:-1] // max(steps, 1)
    return Band(length, starts, -(-edges[1:] // max(steps, 1)) - starts)


def adaptive_avg_pool(rank: int, input: Tensor, output_size: Any) -> Tensor:
    sizes = adaptive_sizes(f"adaptive_avg_pool{rank}d", input, rank, output_size)
    if all(steps == 1 for _, steps in sizes):
        return input.mean(tuple(range(-rank, 0)), keepdim=True)
    each = [_adaptive_band(*size) for size in sizes]
    return _means(input.contiguous() if rank == 3 else input, each, [band.counts for band in each])


def adaptive_max_pool(rank: int, input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
    sizes = adaptive_sizes(f"adaptive_max_pool{rank}d", input, rank, output_size)
    input = input.contiguous() if rank == 3 else input  # there PyTorch does not keep channels last
    return _maxima_of_bands(input, [_adaptive_band(*size) for size in sizes], return_indices)


def fractional_settings(rank: int, input: Tensor, size: Any, ratio: Any, samples: Tensor | None) -> tuple[Size, Tensor]:
    lengths = spatial_shape(input, rank, f"fractional_max_pool{rank}d")
    if size is None:
        if ratio is None:
            raise ValueError(f"fractional_max_pool{rank}d requires specifying either an output_size or an output_ratio")
        ratios = ratio if isinstance(ratio, tuple | list) else [ratio] * rank
        size = [int(length * each) for length, each in zip(lengths, ratios, strict=True)]
    if samples is None:
        samples = ops.rand(*input.shape[:-rank], rank, dtype=input.dtype, device=input.device)
    return size, samples


def fractional_max_pool(
    rank: int,
    input: Tensor,
    kernel_size: Size,
    output_size: Size | None = None,
    output_ratio: Any = None,
    return_indices: bool = False,
    _random_samples: Tensor | None = None,
) -> Any:
    output_size, samples = fractional_settings(rank, input, output_size, output_ratio, _random_samples)
    name, planes, lengths = f"fractional_max_pool{rank}d", input.shape[:-rank], input.shape[-rank:]
    samples = (samples[0] if samples.dim() > len(planes) + 1 else samples[: planes[0]]).detach()
    widths, counts = per_dim(kernel_size, rank, "kernel_size"), per_dim(output_size, rank, "output_size")
    bounds = []
    # In two dimensions PyTorch gives the first sample to the width; in three, to the depth.
    for length, width, steps, shift in zip(lengths, widths, counts, samples.unbind(-1)[:: -1 if rank == 2 else 1]):
        if width <= 0 or steps + width - 1 > length:
            raise RuntimeError(f"{name}: a pool of size {width} cannot make {steps} outputs from {length} inputs")
        step, shift = positions(steps, input), shift[..., None]
        spacing = shift.new_full((), length - width) / max(steps - 1, 1)  # rounded to the samples' precision
        starts = ((step + shift) * spacing).long() - (shift * spacing).long()
        starts = starts.masked_fill(step == steps - 1, length - width).clamp(0, length - width)
        bounds.append((starts, step.new_full((1,), width)))
    values, indices = _maxima(input, bounds, [1] * rank, widths)
    return (values, indices) if return_indices else values


def max_unpool(
    rank: int,
    input: Tensor,
    indices: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    lengths = spatial_shape(input, rank, f"max_unpool{rank}d")
    strides = per_dim(kernel_size if stride is None else stride, rank, "stride")
    geometry = zip(lengths, per_dim(kernel_size, rank, "kernel_size"), strides, per_dim(padding, rank, "padding"))
    usual = [(length - 1) * step + width - 2 * margin for length, width, step, margin in geometry]
    sizes = usual if output_size is None else output_size[-rank:]
    if output_size is not None and (
        len(output_size) not in (rank, rank + 2) or any(abs(a - b) >= step for a, b, step in zip(sizes, usual, strides))
    ):
        raise ValueError(f"invalid output_size {output_size}: it must be within a stride of {usual}")
    if indices.shape != input.shape or indices.dtype != dtypes.int64:
        raise RuntimeError(
            f"Expected int64 indices of shape {list(input.shape)}, but got {indices.dtype} {list(indices.shape)}"
        )
    blank = input.new_zeros((*input.shape[:-rank], math.prod(sizes)))
    return in_format_of(input, blank.scatter(-1, indices.flatten(-rank), input.flatten(-rank)).unflatten(-1, sizes))


def with_indices(pool: Callable[..., Any], options: int) -> Callable[..., Any]:
    """`pool` with `return_indices`, which follows its first `options` arguments, always on."""

    def pool_with_indices(*args: Any, return_indices: bool = True, **kwargs: Any) -> Any:
        if len(args) > options:
            return pool(*args[:options], True, *args[options + 1 :], **kwargs)
        return pool(*args, return_indices=True, **kwargs)

    return pool_with_indices


def of_rank(family: Any, rank: int) -> Any:
    is_widened = rank > 1 if family in (max_unpool, fractional_max_pool) else rank == 3 and family is not lp_pool
    return autocast(cpu="float32" if is_widened else None)(functools.partial(family, rank))


_INDEXED: dict[Any, int] = {max_pool: 6, adaptive_max_pool: 2, fractional_max_pool: 4}
for _family in (*_INDEXED, avg_pool, adaptive_avg_pool, lp_pool, max_unpool):
    for _rank in (2, 3) if _family is fractional_max_pool else (1, 2, 3):
        _pool = op(_name := f"torch.nn.functional.{_family.__name__}{_rank}d")(of_rank(_family, _rank))
        if _family in _INDEXED:
            op(f"{_name}_with_indices")(with_indices(_pool, _INDEXED[_family]))
