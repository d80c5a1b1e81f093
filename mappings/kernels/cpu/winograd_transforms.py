"""3x3 convolution on the CPU by Winograd's F(4x4, 3x3), which needs a quarter of the multiplications.

Each 6x6 patch and each filter is transformed into 36 values. Their products, summed over channels, are transformed
into a 4x4 tile of the result. Filters are transformed as they are used, so no enlarged copy of the weights is kept.
More planes follow those of the 36 points, for `winograd_checks`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tinygrad import UOp, dtypes

from torchless.mappings.kernels.cpu import winograd_checks
from torchless.mappings.kernels.cpu.register_tiles import CACHE_LINE, transposed
from torchless.mappings.kernels.cpu.winograd_checks import POINTS, RESULT_PLANES, WEIGHT_PLANES
from torchless.mappings.language.cpu_kernel import CpuKernel
from torchless.mappings.language.formats import FORMATS
from torchless.mappings.language.fusable import for_any_size
from torchless.mappings.language.iteration import strips
from torchless.mappings.language.kernel import Array, Index, Memory

# The points of evaluation are 0, +-_A, +-_B and infinity. These lose less precision than the usual 1 and 2.
_A, _B = 0.625, 1.5
_RUN = 256  # pixels that are transposed together
MOST_PIXELS = 4096
_CHANNELS = 64  # input channels whose transformed filters are kept together
MOST_TILES = 192  # that share one transform of the filters
_Transform = Callable[[Sequence[UOp]], list[UOp]]


def _input_transform(d: Sequence[UOp]) -> list[UOp]:
    def pair(point: float, other: float) -> list[UOp]:
        even, odd = d[2] * -(other**2) + d[4], d[1] * -(other**2) + d[3]
        return [odd * point + even, odd * -point + even]

    ends = [d[at] * (_A * _B) ** 2 + (d[at + 2] * -(_A**2 + _B**2) + d[at + 4]) for at in (0, 1)]
    return [ends[0], *pair(_A, _B), *pair(_B, _A), ends[1]]


def _filter_transform(g: Sequence[UOp]) -> list[UOp]:
    """Without the usual divisors, which `_output_transform` applies once for all channels."""

    def pair(point: float) -> list[UOp]:
        even = g[2] * point**2 + g[0]
        return [g[1] * point + even, g[1] * -point + even]

    return [g[0], *pair(_A), *pair(_B), g[2]]


def _output_transform(m: Sequence[UOp]) -> list[UOp]:
    over_a, over_b = 1 / (2 * _A**2 * (_A**2 - _B**2)), 1 / (2 * _B**2 * (_B**2 - _A**2))
    sums, differences = (m[1] + m[2], m[3] + m[4]), (m[1] - m[2], m[3] - m[4])
    powers = [
        a * (over_a * _A**power) + b * (over_b * _B**power)
        for power, (a, b) in enumerate((sums, differences, sums, differences))
    ]
    return [m[0] * (_A * _B) ** -2 + powers[0], powers[1], powers[2], powers[3] + m[5]]


def _adjoint(transform: _Transform, size: int) -> _Transform:
    """The transpose of a linear transform that takes `size` values."""
    matrix: Any = [transform([float(at == one) for at in range(size)]) for one in range(size)]  # type: ignore[misc]

    def combination(factors: Sequence[float], values: Sequence[UOp]) -> UOp:
        terms = [value if factor == 1 else value * factor for factor, value in zip(factors, values) if factor]
        return sum(terms[1:], terms[0])

    return lambda values: [combination(factors, values) for factors in matrix]


def _in_2d(transform: _Transform, grid: Sequence[Sequence[UOp]]) -> list[list[UOp]]:
    return [transform(row) for row in zip(*map(transform, zip(*grid, strict=True)), strict=True)]


class Grid(NamedTuple):
    """The tiles of one launch, and how they lie on the source's images."""

    height: Any
    width: Any
    top: Any  # padding
    left: Any
    skipped: Any  # rows of tiles above this launch's
    down: Any
    across: Any
    band: Any  # tiles down and across in a piece of work, which reads at most `MOST_PIXELS`
    segment: Any
    low_bits: Any  # of a float32, those that are the last four in the source's dtype
    result_height: Any
    result_width: Any


def _interleave(k: CpuKernel, pixels: Memory, target: UOp, source: Array, origin: Sequence[UOp], length: UOp) -> None:
    """A run of pixels, from an image, a channel and a position on, each as one vector of channels."""
    (image, first_channel, position), (_, channels, frames, _), lanes = origin, source.shape, k.lanes
    lines = k.scratch(dtypes.float32, lanes * _RUN)
    with strips(k, 0, length, _RUN) as (start, count):
        with k.loop(lanes) as lane:
            channel, frame = k.unravel(k.settle(first_channel + lane), [1, frames])
            with k.when(channel < channels), k.short_loop(count) as at:
                lines[lane * _RUN + at] = source[image, channel, frame, position + start + at]
            with k.when(channel >= channels), k.loop(_RUN // lanes) as step:
                lines[lane * _RUN + step * lanes] = k.join([0.0] * lanes)
        with k.loop((count + lanes - 1) // lanes) as step:
            square = [k.vector(lines, lane * _RUN + step * lanes) for lane in range(lanes)]
            for pixel, values in enumerate(transposed(k, square)):
                pixels[(target + start + step * lanes + pixel) * lanes] = values


def _copy(k: CpuKernel, pixels: Memory, target: UOp, source: Array, origin: Sequence[UOp], length: UOp) -> None:
    """The same for whole vectors of channels that are neighbours already."""
    image, first_channel, position = origin
    with k.loop(length) as at, k.loop(k.lanes) as lane:
        pixels[(target + at) * k.lanes + lane] = source[image, first_channel + lane, 0, position + at]


@for_any_size
def transform_tiles(
    k: CpuKernel, out: Array, source: Array, *sizes: UOp, of_gradient: bool, channels_last: bool, for_weights: bool
) -> None:
    """From (images, channels, frames, pixels) to (planes, blocks, tiles, lanes). Each frame counts as more channels.

    The source is the input, or the gradient of the result, whose tiles do not overlap.
    """
    transform, side = (_adjoint(_output_transform, 6), 4) if of_gradient else (_input_transform, 6)
    grid, lanes, images, zero = Grid(*sizes), k.lanes, source.shape[0], MOST_PIXELS + k.lanes
    bands, segments = (grid.down + grid.band - 1) // grid.band, (grid.across + grid.segment - 1) // grid.segment
    with k.parallel([images, bands, segments, out.shape[1]]) as (image, band, segment, block):
        pixels = k.scratch(dtypes.float32, (zero + 1) * lanes)
        pixels[zero * lanes] = k.join([0.0] * lanes)
        first_y, first_x = k.settle(band * grid.band), k.settle(segment * grid.segment)
        down, across = (grid.down - first_y).minimum(grid.band), (grid.across - first_x).minimum(grid.segment)
        top, left = k.settle((grid.skipped + first_y) * 4 - grid.top), k.settle(first_x * 4 - grid.left)
        first_row, first_column = k.settle(top.maximum(0)), k.settle(left.maximum(0))
        rows = k.settle(((top + down * 4 + side - 4).minimum(grid.height) - first_row).maximum(0))
        columns = k.settle(((left + across * 4 + side - 4).minimum(grid.width) - first_column).maximum(0))
        is_one_run = columns.eq(grid.width)
        with k.loop(is_one_run.where(1, rows)) as row:
            origin = image, block * lanes, k.settle((first_row + row) * grid.width + first_column)
            read = _copy if channels_last else _interleave
            read(k, pixels, k.settle(row * columns), source, origin, is_one_run.where(rows * columns, columns))

        def offsets(start: UOp, count: UOp, pitch: Index) -> list[UOp]:
            places = [start + at for at in range(side)]
            return [k.settle(((at > -1) & (at < count)).where(at * pitch, zero)) for at in places]

        with k.loop(down) as y:
            first_tile = k.settle((image * grid.down + first_y + y) * grid.across + first_x)
            # The tiles that pad the last group are written too: stale memory may hold denormals, which are slow.
            is_last = (first_tile + across).eq(grid.down * grid.across * images)
            starts = offsets(top + y * 4 - first_row, rows, columns)
            with k.loop(is_last.where(-first_tile + out.shape[2], across)) as x:
                steps = offsets(left + x * 4 - first_column, columns, 1)
                square = [[k.vector(pixels, (line + step).minimum(zero) * lanes) for step in steps] for line in starts]
                place = k.settle(out.position((0, block, first_tile + x, 0)))
                if for_weights:
                    energies = winograd_checks.weight_planes(square, grid.low_bits)
                else:
                    below = grid.result_height - (grid.skipped + first_y + y) * 4
                    beside = grid.result_width - (first_x + x) * 4
                    energies = winograd_checks.result_planes(square, grid.low_bits, below, beside)
                for plane, value in enumerate(energies, POINTS):
                    out.memory[place + out.strides[0] * plane] = value
                for point, value in enumerate(value for row in _in_2d(transform, square) for value in row):
                    out.memory[place + out.strides[0] * point] = value


def transform_wgrad(k: CpuKernel, out: Array, doubts: Array, sums: Array) -> None:
    """From the gradient of the transformed filters (planes, filters, channels in whole vectors) to that of the weight.

    A tap that cannot be trusted is NaN, and so are its filter and channel in `doubts`.
    """
    lanes, pitch = k.lanes, _RUN + k.lanes
    with k.tiles(out.shape[:2], _RUN) as ((number,), start, count):
        near = k.scratch(dtypes.float32, WEIGHT_PLANES * pitch)  # the planes themselves map to the same cache sets
        with k.loops([WEIGHT_PLANES, count // lanes]) as (plane, block):
            place = sums.position((plane, number, start + block * lanes))
            near[plane * pitch + block * lanes] = k.vector(sums.memory, place)
        with k.loop(count // lanes) as block:
            first = k.settle(start + block * lanes)
            planes = [k.vector(near, block * lanes + plane * pitch) for plane in range(WEIGHT_PLANES)]
            rows = _in_2d(_adjoint(_filter_transform, 3), [planes[at : at + 6] for at in range(0, POINTS, 6)])
            taps = winograd_checks.trusted_taps(k, [k.settle(tap) for row in rows for tap in row], *planes[POINTS:])
            doubts.memory[doubts.position((number, first))] = sum(taps[1:], taps[0])
            for tap, values in enumerate(taps):
                for lane, value in enumerate(k.split(values)):
                    out[number, first + lane, tap // 3, tap % 3] = value


def _pitch(k: CpuKernel, count: int) -> int:
    """Of planes with `count` pairs of vectors. A power of two would map them to the same cache sets."""
    return (count + 1) * 2 * k.lanes


def _taps(k: CpuKernel, weight: Array, numbers: Sequence[UOp], channel: UOp) -> list[UOp]:
    """Nine vectors of filters. Up to eight taps of each are loaded together, as words."""
    per_word = {FORMATS["float32"]: 1, FORMATS["bfloat16"]: 2}.get(weight.format, 0)
    is_packed = per_word and isinstance(weight.strides[2], int) and weight.strides[2] == 1
    words, taps = min(k.lanes, 8 // per_word) if is_packed else 0, []
    if words:
        rows = [k.vector(weight.memory, weight.position((number, channel, 0)), words) for number in numbers]
        while (half := len(rows) // 2) >= words:  # each row is joined by those that lie `words` after it
            groups = [rows[at : at + words] for at in range(0, len(rows), words)]
            pairs = (pair for first, second in zip(groups[::2], groups[1::2]) for pair in zip(first, second))
            rows = [k.shuffle(*pair, range(k.lanes * words // half)) for pair in pairs]
        taps = transposed(k, rows)
    if per_word == 2:
        bits = [word.bitcast(dtypes.int32) for word in taps]
        taps = [k.settle(tap.bitcast(dtypes.float32)) for word in bits for tap in (word << 16, word & -(1 << 16))]
    return taps + [k.join([weight[each, channel, tap] for each in numbers]) for tap in range(len(taps), 9)]


def _transform_filters(
    k: CpuKernel, transformed: Memory, zeros: Memory, weight: Array, first: UOp, start: UOp, count: UOp, mirrored: UOp
) -> None:
    """Fill (planes, channels, two vectors of filters) and add to `zeros`, for `count` channels from `start` on."""
    (filters, channels), pitch = weight.shape[:2], _pitch(k, _CHANNELS)
    with k.loop(2) as half:
        numbers = [k.settle((first + half * k.lanes + lane).minimum(filters - 1)) for lane in range(k.lanes)]
        with k.loop(count) as step:
            channel = k.settle((start + step).minimum(channels - 1))  # any filter serves the channels of zeros
            nine = _taps(k, weight, numbers, channel)
            taps = [[k.settle(mirrored.where(nine[8 - y - x], nine[y + x])) for x in range(3)] for y in (0, 3, 6)]
            place = k.settle((step * 2 + half) * k.lanes)
            transformed[place + POINTS * pitch] = winograd_checks.energy(nine)
            zeros[half * k.lanes] = winograd_checks.count_zeros(nine, k.vector(zeros, half * k.lanes))
            for point, value in enumerate(value for row in _in_2d(_filter_transform, taps) for value in row):
                transformed[place + point * pitch] = value


def _multiply(
    k: CpuKernel,
    sums: Memory,
    at: UOp,
    patches: Memory,
    left: Index,
    pitch: Index,
    transformed: Memory,
    right: UOp,
    blocks: UOp,
    group: int,
    resume: UOp,
    hint: Callable[[UOp], None],
) -> None:
    """The inner loop: a group of tiles times two vectors of filters, with every accumulator in a register."""
    lanes = k.lanes
    accumulators, places = k.scratch(dtypes.float32, group * 2 * lanes), range(0, group * 2 * lanes, lanes)
    for place in places:
        accumulators[place] = k.join([0.0] * lanes)
    with k.loop(blocks) as block:
        totals = [k.vector(accumulators, place) for place in places]
        values, filters = k.settle(block * pitch + left), k.settle(right + block * (2 * lanes * lanes))
        hint(block)
        for lane in range(lanes):
            pair = [k.vector(transformed, filters + (2 * lane + half) * lanes) for half in range(2)]
            for member in range(group):
                value = k.join([patches[values + (member * lanes + lane)]] * lanes)
                for half in range(2):
                    totals[2 * member + half] = k.settle(value * pair[half] + totals[2 * member + half])
        for place, total in zip(places, totals, strict=True):
            accumulators[place] = total
    with k.when(resume):
        for place in places:
            accumulators[place] = k.vector(accumulators, place) + k.vector(sums, at + place)
    for place in places:
        sums[at + place] = k.vector(accumulators, place)


def _write_tiles(
    k: CpuKernel, out: Array, sums: Memory, tiles: Sequence[UOp], first_filter: UOp, check: Callable[..., None]
) -> None:
    """Transforms the sums in place, and writes one filter at a time: their planes often map to the same cache sets.

    `tiles` is the first one, their count, and how many an image has down and across.
    """
    (first, count, down, across), lanes, pitch = tiles, k.lanes, _pitch(k, MOST_TILES)
    corners = k.scratch(k.index_dtype, MOST_TILES)
    with k.loop(count) as tile:
        image, row, column = k.unravel(k.settle(first + tile), [1, down, across])
        corners[tile] = out.position((image, first_filter, row * 4, column * 4))
    with k.loop(count * 2) as half:
        at = k.settle(half * lanes)
        grid = [[k.vector(sums, at + (6 * y + x) * pitch) for x in range(6)] for y in range(6)]
        pixels = [value for row in _in_2d(_output_transform, grid) for value in row]
        check(half, pixels, k.vector(sums, at + POINTS * pitch))
        for start in range(0, 16, lanes):
            for lane, values in enumerate(transposed(k, pixels[start : start + lanes])):
                sums[at + (start + lane) * pitch] = values
    with k.loops([2, lanes, count]) as (half, number, tile):
        source = k.settle(number * pitch + (tile * 2 + half) * lanes)
        target = k.settle(corners[tile] + (half * lanes + number) * out.strides[1])
        for y, pixel in enumerate(range(0, 16, 4)):
            place = source + (pixel - pixel % lanes) * pitch + pixel % lanes
            out.memory[target + out.strides[2] * y] = k.vector(sums, place, 4)


@for_any_size
def combine(
    k: CpuKernel,
    out: Array,
    doubts: Array,
    patches: Array,
    weight: Array,
    tiles: UOp,
    down: UOp,
    across: UOp,
    share: UOp,
    mirrors: UOp,
    *,
    group: int,
) -> None:
    """Each piece of work is two vectors of filters for `share` groups of tiles. `out` has room for whole pieces.

    `doubts` is (tiles, filters), and becomes 1 where the results cannot be trusted.
    """
    lanes, blocks, groups = k.lanes, patches.shape[1], patches.shape[2] // group
    width, most_blocks, mirrored = 2 * lanes, _CHANNELS // lanes, mirrors > 0
    filter_pitch, sum_pitch = _pitch(k, _CHANNELS), _pitch(k, MOST_TILES)
    with k.parallel([(share + groups - 1) // share, out.shape[1] // width]) as (part, panel):
        transformed, sums = (k.scratch(dtypes.float32, RESULT_PLANES * pitch) for pitch in (filter_pitch, sum_pitch))
        zeros = k.scratch(dtypes.float32, width)
        zeros[0] = zeros[lanes] = k.join([0.0] * lanes)
        first, first_filter = k.settle(part * share), panel * width
        count = k.settle((groups - first).minimum(share))
        with strips(k, 0, blocks, most_blocks) as (start, block_count):
            channels = start * lanes, block_count * lanes
            _transform_filters(k, transformed, zeros, weight, first_filter, *channels, mirrored)
            with k.loop(RESULT_PLANES) as point, k.loop(count) as which:
                at = point * sum_pitch + which * (group * width)
                left = patches.position((point, start, (first + which) * group, 0))

                def fetch(block: UOp) -> None:
                    """The next patches, and a share of the filters that will be transformed next."""
                    is_more, is_last = which + 1 < count, start + block_count >= blocks
                    tile = (first + is_more.where(which + 1, 0)) * group
                    following = k.settle(patches.position((is_more.where(point, point + 1), start + block, tile, 0)))
                    for line in range(0, group * lanes, CACHE_LINE):
                        k.prefetch(patches.memory, following + line)
                    number = is_last.where(panel + 1, panel) * width
                    channel = (is_last.where(0, start + block_count) + block) * lanes
                    down, along = mirrored.where((point & 1) * lanes, point), mirrored.where(point // 2, 0)
                    with k.when(which.eq(0) & (point < width)):
                        for line in range(0, 9 * lanes, CACHE_LINE):
                            ahead = weight.position((number + down, channel + along, 0)) + line
                            k.prefetch(weight.memory, ahead, far=True)

                operands = patches.memory, left, patches.strides[1], transformed, point * filter_pitch
                _multiply(k, sums, at, *operands, block_count, group, start > 0, fetch)
        top, left_over = k.settle(first * group), k.settle((tiles - first * group).minimum(share * group))

        def check(vector: UOp, results: Sequence[UOp], excess: UOp) -> None:
            offset, channels = k.settle((vector & 1) * lanes), k.settle(weight.shape[1], k.index_dtype)
            doubt = winograd_checks.doubt_in_tile(results, excess, k.vector(zeros, offset), channels)
            doubts.memory[doubts.position((top + (vector >> 1), first_filter + offset))] = doubt

        _write_tiles(k, out, sums, (top, left_over, down, across), first_filter, check)
