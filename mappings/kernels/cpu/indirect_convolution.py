"""Convolutions and both their gradients on the CPU as indirect GEMMs, which neither unfold nor pad their input.

Vectors run along the filters, and the input is broadcast from where it lies, at a position's offset plus a tap's.
Positions whose windows have the same taps inside the input form a region, which is one dense product. So padding costs
nothing, nor do the gaps of a strided transposed convolution.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tinygrad import UOp, dtypes

from torchless.mappings.kernels.cpu import register_tiles
from torchless.mappings.kernels.cpu.register_tiles import LINES, RUN, panel_width
from torchless.mappings.language.cpu_kernel import CpuKernel
from torchless.mappings.language.fusable import for_any_size, fusable
from torchless.mappings.language.iteration import strips
from torchless.mappings.language.kernel import Array, Memory

MOST_ROWS = 1024  # positions in a box, and taps of all the channels that are taken together
MOST_REGIONS = 512
# A region's row in the table: the first position and the count along each axis, the count of taps, and then for each
# tap its offset in the input at the first position, and its number.
_TAP_COUNT = 6


class Axis(NamedTuple):
    """The images, or one of three spatial dimensions."""

    positions: Any
    box: Any  # positions that are taken together. A box is one run in memory
    period: Any  # between a region's positions
    step: Any  # in the input, from one of those to the next


class Channels(NamedTuple):
    """Of one group."""

    number: Any
    step: Any  # in the input
    taps: Any
    together: Any


class _Rows:
    """Positions or taps: the offset of each in the input, and that of its row in the panel or among the sums."""

    def __init__(self, k: CpuKernel) -> None:
        self._k, self._count = k, k.scratch(k.index_dtype)
        self.offsets, self.homes = (k.scratch(k.index_dtype, MOST_ROWS) for _ in range(2))

    def clear(self) -> None:
        self._count[0] = 0

    @property
    def count(self) -> UOp:
        return self._count[0]

    def append(self, offset: UOp, row: UOp) -> None:
        at = self.count
        self.offsets[at], self.homes[at], self._count[0] = offset, row * panel_width(self._k.lanes), at + 1


class _Box:
    def __init__(self, k: CpuKernel, axes: Sequence[Axis], regions: Array, number: UOp) -> None:
        self._k, self._axes, self._regions = k, axes, regions
        places = k.unravel(number, _boxes(axes))
        self._starts = [k.settle(at * axis.box) for at, axis in zip(places, axes)]
        self._sizes = [k.settle((axis.positions - at).minimum(axis.box)) for at, axis in zip(self._starts, axes)]
        self.image, self.images = self._starts[0], self._sizes[0]
        self.first = k.settle(_flat(self._starts[1:], [axis.positions for axis in axes[1:]]))
        self.area = k.settle(self._sizes[1] * self._sizes[2] * self._sizes[3])

    def list_positions(self, rows: _Rows, region: UOp) -> None:
        """Appends those that the region has in the box."""
        k, axes = self._k, self._axes
        firsts, counts = ([self._regions[region, 2 * at + field] for at in range(3)] for field in range(2))
        spans = list(zip(firsts, counts, axes[1:], self._starts[1:], self._sizes[1:]))
        z, y, x = ((at < start + size) & (at + count * axis.period > start) for at, count, axis, start, size in spans)
        with k.when(z & y & x):
            skipped, shape, corner = [], [], []
            for first, count, axis, start, size in spans:
                low, high = (((at - first).maximum(0) + axis.period - 1) // axis.period for at in (start, start + size))
                skipped.append(k.settle(low))
                shape.append(k.settle(high.minimum(count) - low))
                corner.append(k.settle(first + low * axis.period - start))
            with k.loops([self.images, *shape[:2]]) as outer, k.plain_loop(shape[2]) as last:
                image, *place = *outer, last
                steps = ((at + low) * axis.step for at, low, axis in zip(place, skipped, axes[1:]))
                inside = (at * axis.period + low for at, low, axis in zip(place, corner, axes[1:]))
                rows.append(sum(steps, (self.image + image) * axes[0].step), _flat([image, *inside], self._sizes))


def _flat(index: Sequence[UOp], shape: Sequence[UOp]) -> UOp:
    return index[0] if len(index) == 1 else _flat(index[:-1], shape[:-1]) * shape[-1] + index[-1]


def _named(sizes: Sequence[UOp]) -> tuple[Channels, list[Axis]]:
    return Channels(*sizes[:4]), [Axis(*sizes[at : at + 4]) for at in range(4, 20, 4)]


def _boxes(axes: Sequence[Axis]) -> list[UOp]:
    return [(axis.positions + axis.box - 1) // axis.box for axis in axes]


def _list_taps(
    k: CpuKernel, rows: _Rows, regions: Array, region: UOp, channels: Channels, first: UOp, depth: UOp
) -> None:
    """Of `depth` channels, from the `first` on."""
    count = regions[region, _TAP_COUNT]
    rows.clear()
    with k.plain_loop(depth) as channel, k.plain_loop(count) as at:
        offset, tap = (regions[region, at * 2 + _TAP_COUNT + field] for field in (1, 2))
        rows.append(offset + (first + channel) * channels.step, channel * channels.taps + tap)


_Range = tuple[_Rows, UOp | int, UOp]  # the first row and the count


def _multiply(
    k: CpuKernel, sums: Memory, panel: Memory, used: UOp, source: Memory, lines: _Range, steps: _Range
) -> None:
    """Adds to each line's sums. A last group repeats its last line, which gets the same sums again."""
    (across, first_line, line_count), (along, first_step, step_count), lanes = lines, steps, k.lanes

    def tile(chosen: list[UOp], offset: UOp | int, vectors: int) -> None:
        starts, accumulators = (
            [across.offsets[line] for line in chosen],
            k.scratch(dtypes.float32, LINES * vectors * lanes),
        )
        places = {(line, at * lanes): (line * vectors + at) * lanes for line in range(LINES) for at in range(vectors)}
        for place in places.values():
            accumulators[place] = k.join([0.0] * lanes)
        with k.loop(step_count) as step:
            shift, row = along.offsets[first_step + step], along.homes[first_step + step]
            values = {at: k.vector(panel, row + offset + at) for at in range(0, vectors * lanes, lanes)}
            for line, start in enumerate(starts):
                factor = k.join([source[start + shift]] * lanes)
                for at, value in values.items():
                    accumulators[places[line, at]] = value * factor + k.vector(accumulators, places[line, at])
        homes = [k.settle(across.homes[line] + offset) for line in chosen]
        for (line, at), place in places.items():
            accumulators[place] = k.vector(accumulators, place) + k.vector(sums, homes[line] + at)
        for (line, at), place in places.items():
            sums[homes[line] + at] = k.vector(accumulators, place)

    with k.loop((line_count + LINES - 1) // LINES) as group:
        chosen = [k.settle((group * LINES + at).minimum(line_count - 1) + first_line) for at in range(LINES)]
        register_tiles.cover(k, used, lambda offset, vectors: tile(chosen, offset, vectors))


def _pack(k: CpuKernel, panel: Memory, row: UOp | int, count: UOp, used: UOp, read: Any) -> None:
    """`count` rows from `read(place in the panel, at)`, which is contiguous in `at`."""
    with strips(k, 0, count, RUN) as (start, some), strips(k, 0, used, k.lanes) as (offset, _):
        first = k.settle((start + row) * panel_width(k.lanes) + offset)
        register_tiles.fill(
            k, panel, first, some, dtypes.float32, lambda lane, at: read((offset + lane).minimum(used - 1), start + at)
        )


def _clear(k: CpuKernel, sums: Memory, rows: UOp) -> None:
    with k.loop(rows * panel_width(k.lanes)) as at:
        sums[at] = 0.0


def _scratch(k: CpuKernel) -> list[Memory]:
    return [k.scratch(dtypes.float32, (MOST_ROWS + k.lanes) * panel_width(k.lanes)) for _ in range(2)]


@fusable(takes_epilogue=True)
@for_any_size
def correlate_regions(
    k: CpuKernel, out: Array, source: Array, weight: Array, regions: Array, span: UOp, *sizes: UOp, transposed: bool
) -> None:
    """`out` is (images, filters, positions), and `weight` is (groups, filters, channels * taps).

    A `transposed` one is (groups, channels, filters * taps).

    `source` is flat, and `sizes` are the fields of `Channels` and of each `Axis`. A piece of work is a box and `span`
    filters.
    """
    groups, (channels, axes), width = weight.shape[0], _named(sizes), panel_width(k.lanes)
    filters, taps = out.shape[1] // groups, channels.taps
    images, z, y, x = _boxes(axes)
    with k.parallel([groups, images * z * y * x, (span + filters - 1) // span]) as (group, number, part):
        box, (panel, sums), positions, steps = _Box(k, axes, regions, number), _scratch(k), _Rows(k), _Rows(k)
        ends = k.scratch(k.index_dtype, MOST_REGIONS + 1)
        positions.clear()
        ends[0] = 0
        with k.plain_loop(regions.shape[0]) as region:
            box.list_positions(positions, region)
            ends[region + 1] = positions.count
        with strips(k, part * span, ((part + 1) * span).minimum(filters), width) as (first, used):
            _clear(k, sums, box.images * box.area)
            with strips(k, 0, channels.number, channels.together) as (start, depth):
                if transposed:
                    with strips(k, 0, used, k.lanes) as (offset, _):
                        numbers = [
                            k.settle((first + (offset + lane).minimum(used - 1)) * taps) for lane in range(k.lanes)
                        ]
                        with k.loop(depth) as channel, k.plain_loop(taps) as tap:
                            values = [weight[group, start + channel, each + tap] for each in numbers]
                            panel[(channel * taps + tap) * width + offset] = k.join(values)
                else:
                    _pack(
                        k, panel, 0, depth * taps, used, lambda line, at: weight[group, first + line, start * taps + at]
                    )
                with k.plain_loop(regions.shape[0]) as region, k.when(ends[region + 1] > ends[region]):
                    _list_taps(k, steps, regions, region, channels, group * channels.number + start, depth)
                    lines = positions, ends[region], ends[region + 1] - ends[region]
                    _multiply(k, sums, panel, used, source.memory, lines, (steps, 0, steps.count))
            with k.loop(box.images) as image, strips(k, 0, box.area, RUN) as (start, count):

                def write(line: UOp, at: UOp, value: UOp) -> None:
                    out[box.image + image, group * filters + first + line, box.first + start + at] = value

                register_tiles.drain(k, sums, used, count, RUN, write, (image * box.area + start) * width)


@for_any_size
def weigh_regions(k: CpuKernel, out: Array, source: Array, gradient: Array, regions: Array, *sizes: UOp) -> None:
    """The weight's gradient, as (splits, groups, filters, channels * taps). Each split sums some of the boxes.

    `gradient` is (images, filters, positions). A piece of work is one panel of filters, for some channels.
    """
    (splits, groups, filters, _), (channels, axes), width = out.shape, _named(sizes), panel_width(k.lanes)
    taps, together = channels.taps, channels.together
    images, z, y, x = _boxes(axes)
    pieces = [splits, groups, (together + channels.number - 1) // together, (filters + width - 1) // width]
    with k.parallel(pieces) as (split, group, block, which):
        (panel, sums), steps, lines, boxes = _scratch(k), _Rows(k), _Rows(k), k.settle(images * z * y * x)
        first, start = k.settle(which * width), k.settle(block * together)
        used, depth = k.settle((filters - first).minimum(width)), k.settle((channels.number - start).minimum(together))
        _clear(k, sums, depth * taps)
        with strips(k, boxes * split // splits, boxes * (split + 1) // splits, 1) as (number, _):
            box = _Box(k, axes, regions, number)
            with k.loop(box.images) as image:

                def read(line: UOp, at: UOp) -> UOp:
                    return gradient[box.image + image, group * filters + first + line, box.first + at]

                _pack(k, panel, image * box.area, box.area, used, read)
            with k.plain_loop(regions.shape[0]) as region:
                steps.clear()
                box.list_positions(steps, region)
                with k.when(steps.count > 0):
                    _list_taps(k, lines, regions, region, channels, group * channels.number + start, depth)
                    _multiply(k, sums, panel, used, source.memory, (lines, 0, lines.count), (steps, 0, steps.count))
        with strips(k, 0, depth * taps, RUN) as (row, count):

            def write(line: UOp, at: UOp, value: UOp) -> None:
                out[split, group, first + line, start * taps + row + at] = value

            register_tiles.drain(k, sums, used, count, RUN, write, row * width)
