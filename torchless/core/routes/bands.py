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
from torchless.core.lazy import fusion, launch
from torchless.core.lazy.reordering import CHANNELS_LAST, as_stored, is_channels_last
from torchless.core.primitives.pointwise import relaid
from torchless.core.primitives.transfer import from_array
from torchless.core.tensor import Tensor, allocated, devices, dtypes, memory_formats, uninitialised, wrap
from torchless.core.tensor.layout import Layout, Shape, broadcast_shapes, image_pieces, packed, strided
from torchless.core.tensor.shape_caches import charge, shape_cache
from torchless.mappings.kernels.common import neighbourhoods

_CPU_SCRATCH = 1 << 18  # values between two passes, which then stay in the cache
_MOST_UNROLLED, _FEWEST_UNROLLED = 27, 1 << 12  # taps of a window; windows that earn back a kernel of their own


class _Sizes(NamedTuple):
    """All that a plan needs to know of a band."""

    results: int
    taps: int
    gap: int
    weight_columns: int
    index_dtype: dtypes.dtype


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
    def sizes(self) -> _Sizes:
        columns = 0 if self.weights is None else self.weights.shape[1]
        return _Sizes(len(self.starts), self.taps, self.gap, columns, dtypes.FROM_NUMPY[self.bounds.dtype])

    def tables(self, real: dtypes.dtype, device: devices.device) -> list[Tensor]:
        """The bounds, and any weights, with a column for each result."""
        bounds = from_array(self.bounds, None, device)
        return [bounds] if self.weights is None else [bounds, from_array(self.weights.T, real, device)]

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


class _Piece(NamedTuple):
    """Some planes: the offsets of their input and their result, and each pass's plan and result."""

    source: int
    target: int
    passes: list[tuple[Any, Layout]]


def _pass_plan(kind: str, out: Layout, source: Layout, dim: int, band: _Sizes, divides: bool) -> Any:
    shape, precise, along = out.shape, dtypes.opmath(out.dtype), [int(at == dim) for at in range(len(out.shape))]

    def table(rows: int, dtype: dtypes.dtype) -> Layout:
        return strided((*shape, rows), (*along, band.results), dtype, out.device)

    steps = [0 if at == dim else stride for at, stride in enumerate(source.strides)]
    values = source.restrided((*shape, source.shape[dim]), (*steps, source.strides[dim]))
    entries = [out, values, table(2, band.index_dtype), band.gap, *[precise] * divides]
    entries += [table(band.weight_columns, precise)] if band.weight_columns else []
    options = {"kind": kind, "taps": band.taps * (band.taps <= neighbourhoods.MOST_UNROLLED), "divides": divides}
    work = out.numel * band.taps
    return fusion.stored_plan(neighbourhoods.combine_bands, *entries, batch=len(shape), work=work, **options)


def _pieces(layout: Layout, planes: int, per_plane: int) -> Iterator[tuple[slice, ...]]:
    """Of the dimensions that come before the bands."""
    count = math.prod(layout.shape[:planes])
    if layout.backend is None or not layout.backend.is_host or not planes or count * per_plane <= _CPU_SCRATCH:
        return iter([()])
    rows = layout.shape[1] if planes > 1 and layout.strides[1] > 1 else 1
    found = image_pieces(layout.shape[0], rows, count // layout.shape[0] // rows * per_plane, _CPU_SCRATCH)
    return (piece[: 1 + (rows > 1)] for piece in found)


def _part(layout: Layout, piece: tuple[slice, ...]) -> tuple[Layout, int]:
    spans = [range(size)[span] for size, span in zip(layout.shape, piece)]
    offset = sum(span.start * stride for span, stride in zip(spans, layout.strides))
    return layout.restrided((*map(len, spans), *layout.shape[len(spans) :]), layout.strides), offset


@shape_cache
def _schedule(
    kind: str, layout: Layout, format: Any, divides: bool, *bands: _Sizes | None
) -> tuple[Layout, Layout, list[int], list[_Piece]]:
    """The result as the program sees it and as it is stored, the bands' numbers in the order of the passes, and the
    pieces.
    """
    planes = len(layout.shape) - len(bands)
    given = [(dim, band) for dim, band in enumerate(bands, planes) if band is not None]
    # A pass along the last dimension reads single values, so it comes when there are fewest.
    passes = [(dim, band) for dim, band in given if band.results < layout.shape[dim]]
    passes += [each for each in reversed(given) if each not in passes]
    shape, between = list(layout.shape), 0
    for dim, band in passes:
        between = max(between, math.prod(shape[planes:])) if dim != passes[0][0] else 0
        shape[dim] = band.results
    wanted = memory_formats.in_format(tuple(shape), layout.dtype, layout.device, format)
    if layout.backend is None or not wanted.numel:
        return wanted, wanted, [], []
    stored = packed(wanted.shape, layout.dtype, layout.device, CHANNELS_LAST) if is_channels_last(layout) else wanted
    precise, order, pieces = dtypes.opmath(layout.dtype), tuple(stored.order()), []
    for piece in _pieces(stored, planes, between):
        (source, first), (target, start) = _part(layout, piece), _part(stored, piece)
        pieces.append(_Piece(first, start, []))
        for dim, band in passes:
            is_last, sizes = dim == passes[-1][0], (*source.shape[:dim], band.results, *source.shape[dim + 1 :])
            out = target if is_last else packed(sizes, precise, layout.device, order)
            pieces[-1].passes.append((_pass_plan(kind, out, source, dim, band, divides and is_last), out))
            source = out
    charge(len(pieces))
    return wanted, stored, [dim - planes for dim, _ in passes], pieces


def combined(kind: str, input: Tensor, bands: Bands, divisor: float | None = None) -> Tensor:
    """The `sum` or `max` over at least one band in each of some dimensions. Autograd is not told."""
    format, input = memory_formats.suggested(input._layout), as_stored(input)
    sizes = [None if band is None else band.sizes for band in bands]
    wanted, stored, order, pieces = _schedule(kind, input._layout, format, divisor is not None, *sizes)
    result, numbers = uninitialised(stored), [] if divisor is None else [float(divisor)]
    tables = [bands[at].tables(dtypes.opmath(stored.dtype), stored.device) for at in order]  # type: ignore[union-attr]
    for piece in pieces:
        source = wrap(fusion.stored(input)._storage, input._layout, input._offset + piece.source)
        for (plan, layout), (bounds, *weights) in zip(piece.passes[:-1], tables):
            launch.start(plan, out := allocated(layout), source, bounds, *weights)
            source = out
        (plan, layout), (bounds, *weights) = piece.passes[-1], tables[-1]
        launch.start(plan, wrap(result._storage, layout, piece.target), source, bounds, *numbers, *weights)
    return relaid(result, wanted)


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
