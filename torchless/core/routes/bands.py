"""Maps that work on one dimension after another, where each result combines a band of neighbours."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from torchless.core.autograd import forward
from torchless.core.autograd.graph import record
from torchless.core.dispatch.batching import over_leading_dims
from torchless.core.dispatch.primitive import primitive
from torchless.core.lazy import fusion
from torchless.core.lazy.reordering import CHANNELS_LAST, as_stored, is_channels_last
from torchless.core.primitives.pointwise import relaid
from torchless.core.primitives.transfer import from_array
from torchless.core.tensor import Tensor, devices, dtypes, memory_formats, uninitialised, viewed
from torchless.core.tensor.layout import Layout, Shape, broadcast_shapes, image_pieces, packed, strided
from torchless.core.tensor.shape_caches import shape_cache
from torchless.mappings.kernels.common import neighbourhoods

_CPU_SCRATCH = 1 << 18  # values between two passes, which then stay in the cache
_MOST_UNROLLED, _FEWEST_UNROLLED = 27, 1 << 12  # taps of a window; windows that earn back a kernel of their own


@dataclass(frozen=True, eq=False)
class Band:
    """Result `j` takes `counts[j]` of `length` values, `gap` apart, from `starts[j]` on, times `weights[j]`."""

    length: int
    starts: np.ndarray
    counts: np.ndarray
    weights: np.ndarray | None = None
    gap: int = 1

    @functools.cached_property
    def taps(self) -> int:
        return int(self.counts.max(initial=1))

    @functools.cached_property
    def bounds(self) -> np.ndarray:
        table = np.stack([self.starts.clip(0, self.length - 1), self.counts])
        return table.astype(np.int32 if self.length < 1 << 31 else np.int64)

    @functools.cached_property
    def adjoint(self) -> Band:
        """Of a band without gaps, whose starts and ends never fall."""
        sources = np.arange(self.length)
        starts = np.searchsorted(self.starts + self.counts, sources, "right")
        counts = (np.searchsorted(self.starts, sources, "right") - starts).clip(min=0)
        if self.weights is None:
            return Band(len(self.starts), starts, counts)
        results = (starts[:, None] + np.arange(counts.max(initial=1))).clip(max=len(self.starts) - 1)
        taps = (sources[:, None] - self.starts[results]).clip(0, self.weights.shape[1] - 1)
        return Band(len(self.starts), starts, counts, self.weights[results, taps])


def weighted(length: int, coordinates: np.ndarray, weights: np.ndarray) -> Band:
    """From tables (result, tap) of rising coordinates. Taps that were clamped to the same one add their weights."""
    starts, merged = coordinates[:, 0], np.zeros_like(weights)
    np.add.at(merged, (np.arange(len(starts))[:, None], coordinates - starts[:, None]), weights)
    return Band(length, starts, coordinates[:, -1] - starts + 1, merged)


class FixedPoint(NamedTuple):
    """A band whose weights are integers, with `bits` fractional bits."""

    band: Band
    bits: int


def in_fixed_point(band: Band) -> FixedPoint:
    """With the 16 bits that PyTorch uses for uint8 images."""
    weights: Any = band.weights
    largest = float(weights.max())
    bits = next((bits for bits in range(22) if int(largest * 2 ** (bits + 1) + 0.5) >= 2**15), 22)
    integers = (weights * 2**bits + np.copysign(0.5, weights)).astype(np.int32)
    return FixedPoint(Band(band.length, band.starts, band.counts, integers), bits)


Bands = Sequence[Band | None]
"""For the last dimensions. None leaves one as it is."""


@shape_cache
def _operands(shape: Shape, dim: int, source: Layout, *tables: Layout) -> list[Layout]:
    """As the kernel takes them. A table is (taps, results)."""
    steps = list(source.strides)
    steps.append(steps[dim])
    steps[dim] = 0
    layouts = [strided((*shape, source.shape[dim]), tuple(steps), source.dtype, source.device)]
    for table in tables:
        along = tuple(int(at == dim) for at in range(len(shape)))
        layouts.append(strided((*shape, table.shape[0]), (*along, table.shape[1]), table.dtype, table.device))
    return layouts


def _pieces(layout: Layout, planes: int, per_plane: int) -> Iterator[tuple[slice, ...]]:
    """Of the dimensions that come before the bands."""
    count = math.prod(layout.shape[:planes])
    if layout.backend is None or not layout.backend.is_host or not planes or count * per_plane <= _CPU_SCRATCH:
        return iter([()])
    rows = layout.shape[1] if planes > 1 and layout.strides[1] > 1 else 1
    found = image_pieces(layout.shape[0], rows, count // layout.shape[0] // rows * per_plane, _CPU_SCRATCH)
    return (piece[: 1 + (rows > 1)] for piece in found)


def combined(kind: str, input: Tensor, bands: Bands, divisor: float | None = None) -> Tensor:
    """The `sum` or `max` over at least one band in each of some dimensions. Autograd is not told."""
    format, input = memory_formats.suggested(input._layout), as_stored(input)
    layout, planes = input._layout, input.ndim - len(bands)
    given = [(dim, band) for dim, band in enumerate(bands, planes) if band is not None]
    # A pass along the last dimension reads single values, so it comes when there are fewest.
    passes = [each for each in given if len(each[1].starts) < each[1].length]
    passes += [each for each in reversed(given) if each not in passes]
    shape, between = list(layout.shape), 0
    for dim, band in passes:
        between = max(between, math.prod(shape[planes:])) if dim != passes[0][0] else 0
        shape[dim] = len(band.starts)
    wanted = memory_formats.in_format(tuple(shape), layout.dtype, layout.device, format)
    if layout.backend is None or not wanted.numel:
        return uninitialised(wanted)
    channels_last = is_channels_last(layout) and packed(wanted.shape, layout.dtype, layout.device, CHANNELS_LAST)
    result = uninitialised(channels_last or wanted)
    precise, order = dtypes.opmath(layout.dtype), tuple(result._layout.order())
    tables = [
        [from_array(band.bounds, None, layout.device)]
        + ([] if band.weights is None else [from_array(band.weights.T, precise, layout.device)])
        for _, band in passes
    ]
    for piece in _pieces(result._layout, planes, between):
        source, target = (input.detach()[piece], result[piece]) if piece else (input, result)
        for at, (dim, band) in enumerate(passes):
            is_last, sizes = at == len(passes) - 1, (*source.shape[:dim], len(band.starts), *source.shape[dim + 1 :])
            out = target if is_last else uninitialised(packed(sizes, precise, layout.device, order))
            _pass(kind, out, source, dim, band, tables[at], divisor if is_last else None)
            source = out
    return relaid(result, wanted)


def _pass(kind: str, out: Tensor, source: Tensor, dim: int, band: Band, tables: Any, divisor: float | None) -> None:
    shape, numbers = out._layout.shape, [] if divisor is None else [fusion.Number(divisor, dtypes.opmath(out.dtype))]
    layouts = _operands(shape, dim, source._layout, *[table._layout for table in tables])
    values, bounds, *weights = map(viewed, (fusion.stored(source), *tables), layouts)
    unrolled, work = band.taps * (band.taps <= neighbourhoods.MOST_UNROLLED), out._layout.numel * band.taps
    options: dict[str, Any] = {"kind": kind, "taps": unrolled, "divides": divisor is not None}
    operands: list[Any] = [values, bounds, band.gap, *numbers, *weights]
    fusion.launch(neighbourhoods.combine_bands, [out], *operands, batch=len(shape), work=work, **options)


@primitive(forward=forward.linear, batching=over_leading_dims)
def summed(input: Tensor, bands: Bands, divisor: float | None = None) -> Tensor:
    return combined("sum", input, bands, divisor)


@summed.backward
def _record_sum(result: Tensor, input: Tensor, bands: Bands, divisor: float | None = None) -> None:
    adjoints = [band and band.adjoint for band in bands]
    record(result, "Resample", (input, lambda gradient: summed(gradient, adjoints, divisor)))


@primitive(batching=over_leading_dims)
def maxima(input: Tensor, bands: Bands) -> Tensor:
    return combined("max", input, bands)


@primitive(batching=over_leading_dims)
def first_maxima(input: Tensor, gaps: Shape, widths: Shape, *bounds: Tensor) -> Tensor:
    """The position in its plane of each window's first maximum.

    `bounds` has the windows' starts and their counts for each dimension in turn, which broadcast to the result.
    `widths` are the highest counts. They are left empty unless every window has a value.
    """
    rank = len(gaps)
    leading = input.detach()[..., *[0] * rank][..., *[None] * rank]
    shape = broadcast_shapes(leading._layout.shape, *(each._layout.shape for each in bounds))
    format = memory_formats.suggested(input._layout) if len(shape) == input.ndim else memory_formats.contiguous_format
    result = uninitialised(memory_formats.in_format(shape, dtypes.int64, input.device, format))
    source = input.detach()[..., *[None] * rank, *[slice(None)] * rank].expand(*shape, *input.shape[-rank:])
    tables = [each.expand(shape) for each in bounds]
    axes = [each for axis in zip(tables[::2], tables[1::2], gaps, strict=True) for each in axis]
    unrolls = input.device is devices.CPU and math.prod(widths) <= _MOST_UNROLLED and result.numel() >= _FEWEST_UNROLLED
    settings: dict[str, Any] = {"batch": len(shape), "work": result.numel() * 16, "widths": widths if unrolls else ()}
    fusion.launch(neighbourhoods.first_maxima, [result], source, *axes, **settings)
    return result
