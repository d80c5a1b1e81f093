"""Convolutions and their gradients as indirect GEMMs on the CPU: their regions, and their pieces of work."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from torchless.core.lazy import fusion
from torchless.core.primitives.reducing import reduced
from torchless.core.primitives.settings import route_cache
from torchless.core.primitives.transfer import from_array
from torchless.core.routes.candidate import Direct
from torchless.core.routes.problems import Convolution
from torchless.core.tensor import Tensor, dtypes, empty, viewed
from torchless.core.tensor.layout import Layout, Shape, packed
from torchless.core.tensor.shape_caches import charge, shape_cache
from torchless.engine.backends.cpu.cpu_device import pool
from torchless.engine.codegen import llvm
from torchless.mappings.kernels.cpu.indirect_convolution import (
    MOST_REGIONS,
    MOST_ROWS,
    Axis,
    Channels,
    correlate_regions,
    weigh_regions,
)
from torchless.mappings.kernels.cpu.register_tiles import LINES, panel_width

_STEPS = 256  # of a product, whose panel then stays in L1
_LEAST_WORK = 1 << 20  # multiplications. Fewer would not earn back a kernel's compilation
_FEWEST_POSITIONS = 64  # that make up for packing a filter's tap
_WIDE = 1 << 18  # values of a group's weight
_LONGEST_FILTER = 64  # along an axis. Listing the regions' taps takes its square


def _ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def _evenly(size: int, most: int) -> int:
    """The size of the fewest equal parts."""
    return _ceil_div(size, _ceil_div(size, max(most, 1)))


class _Span(NamedTuple):
    """A region along one axis."""

    first: int
    length: int
    taps: dict[int, int]  # what each reads at the first position


def _spans(positions: int, size: int, taps: int, step: int, gap: int, shift: int, period: int) -> Iterator[_Span]:
    """A position's tap reads `(position * step + tap * gap + shift) / period`, if that is whole and within `size`."""
    for phase in range(min(period, positions)):
        count, reached = _ceil_div(positions - phase, period), (phase * step + tap * gap + shift for tap in range(taps))
        starts = {tap: at // period for tap, at in enumerate(reached) if not at % period}
        edges = {min(max(_ceil_div(edge - at, step), 0), count) for at in starts.values() for edge in (0, size)}
        for low, high in itertools.pairwise(sorted(edges)):
            if inside := {tap: at + low * step for tap, at in starts.items() if 0 <= at + low * step < size}:
                yield _Span(phase + low * period, high - low, inside)


class _Regions(NamedTuple):
    """Along each of three dimensions."""

    positions: Shape
    taps: Shape
    steps: Shape
    periods: Shape
    spans: list[list[_Span]]

    @property
    def number(self) -> int:
        return math.prod(map(len, self.spans))

    @property
    def products(self) -> int:
        """For one image, channel and filter."""
        return math.prod(sum(span.length * len(span.taps) for span in spans) for spans in self.spans)


@shape_cache
def _regions(problem: Convolution) -> _Regions:
    (stride, before, _, dilation, _), sizes = problem.geometry, (problem.output.shape[2:], problem.input.shape[2:])
    ones = (1,) * len(stride)
    if problem.kind == "dgrad":
        axes = zip(*sizes[::-1], problem.taps, ones, (-gap for gap in dilation), before, stride)
    else:
        axes = zip(*sizes, problem.taps, stride, dilation, (-pad for pad in before), ones)
    three = [*[(1, 1, 1, 1, 1, 0, 1)] * (3 - len(stride)), *axes]
    positions, _, taps, steps, _, _, periods = zip(*three)
    return _Regions(positions, taps, steps, periods, [list(_spans(*axis)) for axis in three])


def _table(regions: _Regions, strides: Shape) -> np.ndarray:
    table = np.zeros((regions.number, 7 + 2 * math.prod(regions.taps)), np.int64)
    for row, spans in zip(table, itertools.product(*regions.spans)):
        taps = [(0, 0)]
        for span, stride, count in zip(spans, strides, regions.taps):
            taps = [
                (offset + at * stride, number * count + tap) for offset, number in taps for tap, at in span.taps.items()
            ]
        fields = [*(field for span in spans for field in span[:2]), len(taps), *itertools.chain(*taps)]
        row[: len(fields)] = fields
    charge(table.size // 50)
    return table


class _Plan(NamedTuple):
    table: np.ndarray
    axes: tuple[int, ...]
    boxes: int


def _plan(problem: Convolution, source: Layout, most: int) -> _Plan:
    """For boxes of at `most` so many positions."""
    regions, strides = _regions(problem), (0, 0, *source.strides[2:])[-3:]
    positions, steps = (
        (source.shape[0], *regions.positions),
        (source.strides[0], *map(int.__mul__, regions.steps, strides)),
    )
    box = [_evenly(size, most // math.prod(positions[at + 1 :])) for at, size in enumerate(positions)]
    axes = map(Axis, positions, box, (1, *regions.periods), steps)
    return _Plan(_table(regions, strides), tuple(itertools.chain(*axes)), math.prod(map(_ceil_div, positions, box)))


def _widths(problem: Convolution) -> tuple[int, int]:
    """The filters and the channels of a group, which change places in dgrad."""
    filters, channels = problem.sizes[1], problem.weight.shape[1]
    return (channels, filters) if problem.kind == "dgrad" else (filters, channels)


def _is_balanced(pieces: int) -> bool:
    return pieces % pool.count == 0 or pieces >= 8 * pool.count


@route_cache
def _correlation_plan(problem: Convolution, source: Layout) -> tuple[np.ndarray, tuple[int, ...]]:
    groups, (filters, channels), taps = problem.geometry.groups, _widths(problem), math.prod(problem.taps)
    regions, width = _regions(problem), panel_width(llvm.vector_lanes())
    panels, positions = _ceil_div(filters, width), source.shape[0] * math.prod(regions.positions)
    plan = _plan(
        problem, source, min(MOST_ROWS, _ceil_div(positions, pool.count // math.gcd(panels * groups, pool.count)))
    )
    span = next(
        (at for at in range(panels, 1, -1) if not panels % at and plan.boxes * groups * panels // at >= 8 * pool.count),
        1,
    )
    together = _evenly(channels, min(_STEPS * math.prod(regions.periods), MOST_ROWS) // taps)
    return plan.table, (span * width, *Channels(channels, source.strides[1], taps, together), *plan.axes)


@route_cache
def _wgrad_plan(problem: Convolution, source: Layout) -> tuple[np.ndarray, int, tuple[int, ...]]:
    (groups, filters, _, _), channels = problem.sizes, problem.weight.shape[1]
    plan = _plan(problem, source, min(MOST_ROWS, _ceil_div(problem.sizes[2], pool.count)))
    together = _evenly(channels, MOST_ROWS // math.prod(problem.taps))
    pieces = groups * _ceil_div(channels, together) * _ceil_div(filters, panel_width(llvm.vector_lanes()))
    splits = min(_ceil_div(4 * pool.count, pieces), plan.boxes)
    while not _is_balanced(pieces * splits) and splits < plan.boxes:
        splits += 1
    return plan.table, splits, (*Channels(channels, source.strides[1], math.prod(problem.taps), together), *plan.axes)


def _flat(source: Tensor) -> Tensor:
    """All its memory, so that one kernel serves every rank and order."""
    layout = source._layout
    return viewed(source, packed((layout.span,), layout.dtype, layout.device))


def _skips_much(problem: Convolution) -> bool:
    """Whether over a third of a GEMM's multiplications would be by padding."""
    regions = _regions(problem._replace(kind="fprop"))
    return 3 * regions.products < 2 * math.prod((*regions.positions, *problem.taps))


def _is_ample(problem: Convolution) -> bool:
    """Not on Arm, where this has not been timed, nor for bfloat16 that the CPU multiplies as it is."""
    if llvm.vector_lanes() < 8 or (
        dtypes.bfloat16 in (problem.input.dtype, problem.weight.dtype) and llvm.multiplies_bfloat16()
    ):
        return False
    positions = problem.input.numel // problem.input.shape[1] if problem.kind == "dgrad" else problem.sizes[2]
    regions = _regions(problem)
    has_positions = positions >= max(_FEWEST_POSITIONS * math.prod(regions.periods), LINES * regions.number)
    return has_positions and problem.work >= _LEAST_WORK and not problem.is_depthwise


def _is_wide_matmul(problem: Convolution) -> bool:
    """Windows that do not overlap unfold into no more than the input, and a GEMM streams that better once it is wide.

    A stride counts as width, since it spreads the values that are read in place over more cache lines.
    """
    (_, filters, _, k), stride = problem.sizes, problem.geometry.stride
    is_disjoint = all(map(int.__le__, problem.taps, stride))
    return is_disjoint and filters * k * math.prod(stride) >= _WIDE


def _is_mostly_weight(problem: Convolution) -> bool:
    """Whether transposing a large weight would cost more than unfolding its few windows."""
    _, filters, positions, k = problem.sizes
    return filters >= 4 * positions and filters * k >= 2 * _WIDE and not _skips_much(problem)


def _work(problem: Convolution) -> int:
    return problem.work // 16 + problem.out.numel


class Fprop(Direct[Convolution]):
    name, kind = "indirect convolution", "fprop"

    def supports(self, problem: Convolution) -> bool:
        fits = len(problem.taps) <= 3 and max(problem.taps) <= _LONGEST_FILTER and math.prod(problem.taps) <= MOST_ROWS
        return (
            fits
            and dtypes.opmath(problem.input.dtype) is dtypes.float32
            and 0 < _regions(problem).number <= MOST_REGIONS
        )

    def pays(self, problem: Convolution) -> bool:
        """With AVX-512 the panel convolution is kept, unless much of its work would be on padding."""
        if not _is_ample(problem) or 2 * _widths(problem)[0] < llvm.vector_lanes():
            return False
        if problem.is_matmul or _is_wide_matmul(problem) or (self.kind == "fprop" and _is_mostly_weight(problem)):
            return False
        return llvm.vector_lanes() == 8 or _skips_much(problem)

    def run(self, problem: Convolution, source: Tensor, weight: Tensor) -> Tensor:
        source, (groups, filters, _, _) = fusion.stored(source.float()), problem.sizes
        table, sizes = _correlation_plan(problem, source._layout)
        weight = fusion.stored(weight.contiguous()).view(groups, filters, -1)
        result, transposed = empty(problem.out.shape, dtypes.float32, source.device), self.kind == "dgrad"
        operands = _flat(source), weight, from_array(table, None, source.device)
        fusion.launch(
            correlate_regions, [result.flatten(2)], *operands, *sizes, work=_work(problem), transposed=transposed
        )
        return result


class Dgrad(Fprop):
    name, kind = "indirect dgrad", "dgrad"

    def pays(self, problem: Convolution) -> bool:
        phases = math.prod(problem.geometry.stride)
        if phases == 1:  # as fprop, a video may get Winograd's method
            return len(problem.taps) < 3 and super().pays(problem)
        suits = _is_ample(problem) and phases <= 8 and _widths(problem)[0] >= llvm.vector_lanes()
        return suits and not _is_wide_matmul(problem) and not _is_mostly_weight(problem)


class Wgrad(Fprop):
    name, kind = "indirect wgrad", "wgrad"

    def pays(self, problem: Convolution) -> bool:
        """The gradient is packed an image at a time, which is slow for a few pixels."""
        is_tiny = math.prod(problem.output.shape[2:]) < 4 and _is_wide_matmul(problem)
        return _is_ample(problem) and not is_tiny and not _is_mostly_weight(problem)

    def run(self, problem: Convolution, source: Tensor, gradient: Tensor) -> Tensor:
        source, gradient = fusion.stored(source.float()), fusion.stored(gradient.contiguous()).flatten(2)
        table, splits, sizes = _wgrad_plan(problem, source._layout)
        shape = splits, *problem.sizes[:2], problem.sizes[3]
        sums, regions = empty(shape, dtypes.float32, source.device), from_array(table, None, source.device)
        fusion.launch(weigh_regions, [sums], _flat(source), gradient, regions, *sizes, work=_work(problem))
        return (reduced("sum", sums, (0,), dtypes.float32, keepdim=False) if splits > 1 else sums).view(
            problem.out.shape
        )
