"""Computes the results that `winograd_checks` doubts again, as plain sums over their own windows."""

from collections.abc import Callable

from tinygrad import UOp, dtypes

from torchless.mappings.kernels.cpu.register_tiles import LINES
from torchless.mappings.language.cpu_kernel import CpuKernel
from torchless.mappings.language.fusable import for_any_size
from torchless.mappings.language.iteration import strips
from torchless.mappings.language.kernel import Array, Memory

_FILTERS, _CHANNELS = 256, 64  # at a time
_READ = 8  # pixels of a row, of which a patch needs six: a whole vector is the faster
_LINE = 3 * _READ
_UNFOLDED = 3 * 6 * 4  # a patch's rows, from each column of taps on. Any tap's 16 pixels are then neighbours


def _unfold(
    k: CpuKernel, unfolded: Memory, source: Array, width: UOp, origin: tuple[UOp, UOp, UOp, UOp], channels: UOp
) -> None:
    """The patches of some channels, from an image, a channel, a row and a column on. Frames count as channels."""
    (image, first_channel, top, left), lines = origin, k.scratch(dtypes.float32, 6 * _LINE)
    start = k.settle(left.minimum(width - _READ).maximum(0))
    count = k.settle(((left > -6) & (left < width)).where(width.minimum(_READ), 0))
    with k.loop(6 * _LINE) as at:
        lines[at] = 0.0
    first_row = k.settle((-top).maximum(0))
    rows = k.settle((source.shape[3] // width - top).minimum(6) - first_row)
    with k.loop(channels) as step:
        channel, frame = k.unravel(k.settle(first_channel + step), [1, source.shape[2]])
        with k.loop(rows) as row, k.short_loop(count) as at:
            pixel = source[image, channel, frame, (top + first_row + row) * width + start + at]
            lines[(first_row + row) * _LINE + _READ + start - left + at] = pixel
        with k.plain_loop(6) as y:
            for x in range(3):
                unfolded[step * _UNFOLDED + y * 4 + x * 24] = k.vector(lines, y * _LINE + _READ + x, 4)


def _multiply(k: CpuKernel, sums: Memory, unfolded: Memory, channels: UOp, taps: Callable[..., list[UOp]]) -> None:
    """The tile of each of `LINES` filters, summed in registers. `taps(channel, tap)` has a value for each."""
    accumulators, places = k.scratch(dtypes.float32, LINES * 16), range(0, LINES * 16, k.lanes)
    for place in places:
        accumulators[place] = k.join([0.0] * k.lanes)
    with k.loops([channels, 3]) as (channel, y), k.plain_loop(3) as x:
        corner, factors = k.settle(channel * _UNFOLDED + y * 4 + x * 24), taps(channel, k.settle(y * 3 + x))
        pixels = {at: k.vector(unfolded, corner + at) for at in range(0, 16, k.lanes)}
        for place in places:
            accumulators[place] = pixels[place % 16] * factors[place // 16] + k.vector(accumulators, place)
    for place in places:
        sums[place] = k.vector(accumulators, place)


@for_any_size
def redo_tiles(
    k: CpuKernel, out: Array, source: Array, weight: Array, doubts: Array, mirrored: UOp, *sizes: UOp
) -> None:
    """`source` is (images, channels, frames, pixels), and `doubts` is (images, tiles down, tiles across, filters).

    `sizes` are the source's width and its padding above and to the left.
    """
    (width, above, beside), (filters, channels, _) = sizes, weight.shape
    with k.tiles([*doubts.shape[:3], filters], _FILTERS) as ((image, down, across), first, some):
        doubtful = k.fold("sum", dtypes.int32, [some], lambda at: doubts[image, down, across, first + at] > 0)
        with k.when(doubtful > 0):
            chosen, found = k.scratch(k.index_dtype, _FILTERS), k.scratch(k.index_dtype)
            unfolded, sums = k.scratch(dtypes.float32, _CHANNELS * _UNFOLDED), k.scratch(dtypes.float32, LINES * 16)
            found[0] = 0
            with k.plain_loop(some) as at, k.when(doubts[image, down, across, first + at] > 0):
                chosen[found[0]] = first + at
                found[0] = found[0] + 1
                with k.plain_loop(4) as y:
                    out.memory[out.position((image, first + at, down * 4 + y, across * 4))] = k.join([0.0] * 4)
            count = found[0]
            with strips(k, 0, channels, _CHANNELS) as (start, depth):
                _unfold(k, unfolded, source, width, (image, start, down * 4 - above, across * 4 - beside), depth)
                with strips(k, 0, count, LINES) as (group, lines):
                    numbers = [chosen[(group + line).minimum(count - 1)] for line in range(LINES)]

                    def taps(channel: UOp, tap: UOp) -> list[UOp]:
                        return [
                            weight[number, start + channel, (mirrored > 0).where(-tap + 8, tap)] for number in numbers
                        ]

                    _multiply(k, sums, unfolded, depth, taps)
                    with k.plain_loop(lines) as line, k.plain_loop(4) as y:
                        row = out.position((image, chosen[group + line], down * 4 + y, across * 4))
                        out.memory[row] = k.vector(out.memory, row, 4) + k.vector(sums, line * 16 + y * 4, 4)


@for_any_size
def pad_planes(k: CpuKernel, out: Array, source: Array, doubts: Array, top: UOp, left: UOp, skipped: UOp) -> None:
    """Copies those channels of `source` whose row of `doubts` has a NaN to `out`, (channels, images, rows, columns).

    `top` and `left` are padding, and `skipped` rows of the padded source are left out.
    """
    (channels, images, rows, columns), (*_, height, width) = out.shape, source.shape
    with k.parallel([channels]) as (channel,):
        doubt = k.fold("sum", dtypes.float32, [doubts.shape[1]], lambda at: doubts[channel, at])
        with k.when(doubt.isnan()):
            with k.loop(images * rows * columns) as at:
                out.memory[out.position((channel, 0, 0, 0)) + at] = 0.0
            first = k.settle((top - skipped).maximum(0))
            inside = [images, (top - skipped + height).minimum(rows) - first]
            with k.loops(inside) as (image, row), k.short_loop((-left + columns).minimum(width)) as at:
                out[channel, image, first + row, left + at] = source[image, channel, skipped - top + first + row, at]


@for_any_size
def redo_taps(k: CpuKernel, taps: Array, source: Array, gradient: Array, doubts: Array) -> None:
    """Replaces each NaN in a weight's gradient, from what `pad_planes` made of both operands, in the same shape."""
    _, images, rows, columns = source.shape
    with (
        k.parallel([doubts.shape[0]]) as (number,),
        k.plain_loop(doubts.shape[1]) as channel,
        k.when(doubts[number, channel].isnan()),
        k.loops([3, 3]) as (y, x),
        k.when(taps[number, channel, y, x].isnan()),
    ):
        left = k.settle(gradient.position((number, 0, 0, 0)))
        right = k.settle(source.position((channel, 0, y, x)))

        def product(at: UOp) -> UOp:
            return gradient.memory[left + at] * source.memory[right + at]

        def in_window(image: UOp, row: UOp, column: UOp) -> UOp:
            return product((image * rows + row) * columns + column)

        # One long run is the faster, but in it the gradient's padding may meet an infinity.
        total = k.fold("sum", dtypes.float32, [(images * rows - 2) * columns - 2], product)
        taps[number, channel, y, x] = total
        with k.when(total.isnan()):
            taps[number, channel, y, x] = k.fold("sum", dtypes.float32, [images, rows - 2, columns - 2], in_window)
