"""3x3 convolution on the CPU by Winograd's F(4x4, 3x3), which needs a quarter of the multiplications.

Each 6x6 patch and each filter is turned into 36 values. Multiplying those, summing over channels and turning back gives
a 4x4 tile of the result. Filters are turned as they are used, so that no enlarged copy of the weights is kept.
"""

from collections.abc import Callable, Sequence
from typing import Any

from tinygrad import UOp, dtypes

from torchless.mappings.language.kernel import Array, Index, Kernel, Memory

# The points of evaluation are 0, +-_A, +-_B and infinity. These lose less precision than the usual 1 and 2.
_A, _B = 0.625, 1.5
_SEGMENT = 128  # pixels of a row that are transposed together
_CHANNELS = 128  # input channels whose turned filters are kept together
MOST_TILES = 192  # that share one turning of the filters
_Transform = Callable[[Sequence[UOp]], list[UOp]]


def _turn_patch(d: Sequence[UOp]) -> list[UOp]:
    def pair(point: float, other: float) -> list[UOp]:
        even, odd = d[2] * -(other**2) + d[4], d[1] * -(other**2) + d[3]
        return [odd * point + even, odd * -point + even]

    ends = [d[at] * (_A * _B) ** 2 + (d[at + 2] * -(_A**2 + _B**2) + d[at + 4]) for at in (0, 1)]
    return [ends[0], *pair(_A, _B), *pair(_B, _A), ends[1]]


def _turn_filter(g: Sequence[UOp]) -> list[UOp]:
    """Without the usual divisors, which `_turn_back` applies once for all channels."""

    def pair(point: float) -> list[UOp]:
        even = g[2] * point**2 + g[0]
        return [g[1] * point + even, g[1] * -point + even]

    return [g[0], *pair(_A), *pair(_B), g[2]]


def _turn_back(m: Sequence[UOp]) -> list[UOp]:
    over_a, over_b = 1 / (2 * _A**2 * (_A**2 - _B**2)), 1 / (2 * _B**2 * (_B**2 - _A**2))
    sums, differences = (m[1] + m[2], m[3] + m[4]), (m[1] - m[2], m[3] - m[4])
    powers = [
        a * (over_a * _A**power) + b * (over_b * _B**power)
        for power, (a, b) in enumerate((sums, differences, sums, differences))
    ]
    return [m[0] * (_A * _B) ** -2 + powers[0], powers[1], powers[2], powers[3] + m[5]]


def _adjoint(transform: _Transform, size: int) -> _Transform:
    """Of a transform that takes `size` values."""
    matrix: Any = [transform([float(at == one) for at in range(size)]) for one in range(size)]  # type: ignore[misc]

    def combination(factors: Sequence[float], values: Sequence[UOp]) -> UOp:
        terms = [value if factor == 1 else value * factor for factor, value in zip(factors, values) if factor]
        return sum(terms[1:], terms[0])

    return lambda values: [combination(factors, values) for factors in matrix]


def _both_ways(transform: _Transform, grid: Sequence[Sequence[UOp]]) -> list[list[UOp]]:
    return [transform(row) for row in zip(*map(transform, zip(*grid, strict=True)), strict=True)]


def interleave(k: Kernel, out: Array, source: Array, top: UOp, left: UOp, first_row: UOp) -> None:
    """Pad `source` (images, channels, rows, columns) into `out` (images, blocks, rows, columns, lanes), from a
    row on.
    """
    lanes, (_, channels, height, width) = k.lanes, source.shape
    with k.tiles(out.shape[:4], _SEGMENT) as ((image, block, row), start, count):
        lines = k.scratch(dtypes.float32, lanes * _SEGMENT)
        steps = k.settle((count + lanes - 1) // lanes)
        source_row, skipped = k.settle(row + first_row - top), k.settle((left - start).maximum(0))
        length = k.settle((left + width - start).minimum(count) - skipped)
        with k.loop(lanes) as lane:
            with k.loop(steps) as step:
                lines[lane * _SEGMENT + step * lanes] = k.join([0.0] * lanes)
            channel = block * lanes + lane
            with k.when((source_row > -1) & (source_row < height) & (channel < channels)), k.loop(length) as column:
                lines[lane * _SEGMENT + skipped + column] = source[
                    image, channel, source_row, start + skipped - left + column
                ]
        with k.loop(steps) as step:
            square = [k.split(k.vector(lines, lane * _SEGMENT + step * lanes)) for lane in range(lanes)]
            corner = k.settle(out.position((image, block, row, start + step * lanes, 0)))
            for at, values in enumerate(zip(*square, strict=True)):
                out.memory[corner + at * lanes] = k.join(values)


def _locate(k: Kernel, tile: UOp, down: UOp, across: UOp) -> tuple[UOp, UOp, UOp]:
    """A tile's image, first row and first column."""
    line = k.settle(tile // across)
    image = k.settle(line // down)
    return image, k.settle((line - image * down) * 4), k.settle((tile - line * across) * 4)


def _turn_squares(
    k: Kernel, out: Array, source: Array, grid: Sequence[UOp], group: int, transform: _Transform, side: int
) -> None:
    """From `interleave`'s result to (36, groups of tiles, blocks, tiles in a group, lanes)."""
    tiles, down, across = grid
    with k.parallel(out.shape[1:3]) as (which, block), k.loop(group) as member:
        image, top, left = _locate(k, (which * group + member).minimum(tiles - 1), down, across)
        rows = [k.settle(source.position((image, block, top + row, left, 0))) for row in range(side)]
        square = [[k.vector(source.memory, row + column * k.lanes) for column in range(side)] for row in rows]
        place = k.settle(out.position((0, which, block, member, 0)))
        for point, value in enumerate(value for row in _both_ways(transform, square) for value in row):
            out.memory[place + out.strides[0] * point] = value


def turn_patches(k: Kernel, out: Array, source: Array, *grid: UOp, group: int) -> None:
    """`grid` is the number of tiles, and how many an image has down and across."""
    _turn_squares(k, out, source, grid, group, _turn_patch, 6)


def turn_gradients(k: Kernel, out: Array, source: Array, *grid: UOp, group: int) -> None:
    """The same for the gradient of each tile of the result."""
    _turn_squares(k, out, source, grid, group, _adjoint(_turn_back, 6), 4)


def turn_to_taps(k: Kernel, out: Array, sums: Array) -> None:
    """From the gradient of the turned filters (36, filters, channels in whole vectors) to that of the weight."""
    with k.parallel([out.shape[0], out.shape[1] // k.lanes]) as (number, block):
        first = k.settle(block * k.lanes)
        grid = [[k.vector(sums.memory, sums.position((6 * y + x, number, first))) for x in range(6)] for y in range(6)]
        for y, row in enumerate(_both_ways(_adjoint(_turn_filter, 3), grid)):
            for x, values in enumerate(row):
                for lane, value in enumerate(k.split(values)):
                    out[number, first + lane, y, x] = value


def _turn_filters(
    k: Kernel, turned: Memory, weight: Array, first: UOp, start: UOp, count: UOp, pitch: int, mirrored: bool
) -> None:
    """Fill (36, channels, two vectors of filters), for `count` channels from `start` on."""
    (filters, channels), order = weight.shape[:2], (2, 1, 0) if mirrored else (0, 1, 2)
    with k.loop(2) as half:
        numbers = [k.settle((first + half * k.lanes + lane).minimum(filters - 1)) for lane in range(k.lanes)]
        with k.loop(count) as step:
            channel = k.settle((start + step).minimum(channels - 1))  # any filter serves the channels of zeros
            taps = [[k.join([weight[number, channel, y, x] for number in numbers]) for x in order] for y in order]
            place = k.settle((step * 2 + half) * k.lanes)
            for point, value in enumerate(value for row in _both_ways(_turn_filter, taps) for value in row):
                turned[place + point * pitch] = value


def _multiply(
    k: Kernel,
    sums: Memory,
    at: UOp,
    patches: Memory,
    left: Index,
    turned: Memory,
    right: UOp,
    blocks: UOp,
    group: int,
    resume: UOp,
) -> None:
    """The inner loop: a group of tiles times two vectors of filters, with every running sum in a register."""
    lanes = k.lanes
    running, places = k.scratch(dtypes.float32, group * 2 * lanes), range(0, group * 2 * lanes, lanes)
    for place in places:
        running[place] = k.join([0.0] * lanes)
    with k.loop(blocks) as block:
        totals = [k.vector(running, place) for place in places]
        values, filters = k.settle(block * (group * lanes) + left), k.settle(right + block * (2 * lanes * lanes))
        for lane in range(lanes):
            pair = [k.vector(turned, filters + (2 * lane + half) * lanes) for half in range(2)]
            for member in range(group):
                value = k.join([patches[values + (member * lanes + lane)]] * lanes)
                for half in range(2):
                    totals[2 * member + half] = k.settle(value * pair[half] + totals[2 * member + half])
        for place, total in zip(places, totals, strict=True):
            running[place] = total
    with k.when(resume):
        for place in places:
            running[place] = k.vector(running, place) + k.vector(sums, at + place)
    for place in places:
        sums[at + place] = k.vector(running, place)


def combine(
    k: Kernel,
    out: Array,
    patches: Array,
    weight: Array,
    tiles: UOp,
    down: UOp,
    across: UOp,
    share: UOp,
    *,
    group: int,
    mirrored: bool,
) -> None:
    """Each piece of work is two vectors of filters for `share` groups of tiles. `out` has room for whole pieces."""
    lanes, (_, groups, blocks, _, _) = k.lanes, patches.shape
    width, most_blocks = 2 * lanes, _CHANNELS // lanes
    # Off powers of two, for the cache's sake.
    filter_pitch, sum_pitch = (_CHANNELS + 1) * width, (MOST_TILES + 1) * width
    with k.parallel([(share + groups - 1) // share, out.shape[1] // width]) as (part, panel):
        turned, sums = k.scratch(dtypes.float32, 36 * filter_pitch), k.scratch(dtypes.float32, 36 * sum_pitch)
        first = k.settle(part * share)
        count = k.settle((groups - first).minimum(share))
        with k.loop((blocks + most_blocks - 1) // most_blocks) as stage:
            start = k.settle(stage * most_blocks)
            depth = k.settle((blocks - start).minimum(most_blocks))
            _turn_filters(k, turned, weight, panel * width, start * lanes, depth * lanes, filter_pitch, mirrored)
            with k.loop(36) as point, k.loop(count) as which:
                at, left = (
                    point * sum_pitch + which * (group * width),
                    patches.position((point, first + which, start, 0, 0)),
                )
                _multiply(k, sums, at, patches.memory, left, turned, point * filter_pitch, depth, group, stage > 0)
        with k.loop((tiles - first * group).minimum(share * group)) as tile, k.loop(2) as half:
            image, top, left = _locate(k, first * group + tile, down, across)
            at = k.settle(tile * width + half * lanes)
            grid = [[k.vector(sums, at + (6 * y + x) * sum_pitch) for x in range(6)] for y in range(6)]
            for y, row in enumerate(_both_ways(_turn_back, grid)):
                corner = k.settle(out.position((image, panel * width + half * lanes, top + y, left)))
                for lane, values in enumerate(zip(*map(k.split, row), strict=True)):
                    out.memory[corner + out.strides[1] * lane] = k.join(values)
