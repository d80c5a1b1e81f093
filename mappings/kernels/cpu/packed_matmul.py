"""Batches of products in any layout, as in a backward pass. Each piece of work packs what it reads.

For FMA instructions, packing widens half precision. The other units take words of two bfloat16, neighbours in k.
"""

from collections.abc import Callable, Sequence

from tinygrad import UOp, dtypes

from torchless.mappings.kernels.cpu import register_tiles
from torchless.mappings.kernels.cpu.blas_matmul import matrix
from torchless.mappings.kernels.cpu.register_tiles import AMX_ROWS, CACHE_LINE, LINES, RUN, STRETCH, Unit, panel_width
from torchless.mappings.language.cpu_kernel import CpuKernel, Matrix
from torchless.mappings.language.formats import packed
from torchless.mappings.language.fusable import for_any_size, fusable
from torchless.mappings.language.iteration import strips
from torchless.mappings.language.kernel import Array, Index, Memory

TALLEST, WIDEST = 288, 256  # of a piece of work, whose sums and operands stay in L2


class _Strip:
    """`count` values of k from `start` on, at most `RUN`, in the steps that a unit takes."""

    def __init__(self, k: CpuKernel, unit: Unit, start: UOp, count: UOp) -> None:
        self.k, self.start, self.count = k, start, count
        self.per_word, self.dtype = (1, dtypes.float32) if unit == "fma" else (2, dtypes.uint16)
        together = AMX_ROWS if unit == "amx" else 1  # steps, which zeros fill up
        self.steps = k.settle((count + (together * self.per_word - 1)) // (together * self.per_word) * together)
        # Of a packed row and of a panel, in words. Powers of two would map them to the same cache sets.
        self.row_pitch = RUN // self.per_word + CACHE_LINE
        self.panel_pitch = (RUN // self.per_word + 1) * panel_width(k.lanes)

    def stored(self, value: UOp) -> UOp:
        return value if self.per_word == 1 else (value.bitcast(dtypes.uint32) >> 16).cast(dtypes.uint16)

    def word(self, step: UOp, value: Callable[[UOp], UOp]) -> UOp:
        """From `value(place in k)`."""
        if self.per_word == 1:
            return value(self.start + step.minimum(self.count - 1))
        places = step * 2, step * 2 + 1
        halves = (self.stored(value(self.start + at.minimum(self.count - 1))) for at in places)
        return packed([(at < self.count).where(half, 0) for at, half in zip(places, halves)]).bitcast(dtypes.float32)


def _across(k: CpuKernel, breadth: UOp, visit: Callable[[UOp, UOp], None]) -> None:
    """Calls `visit(panel, place in it)` for so many columns."""
    width = panel_width(k.lanes)
    whole = k.settle(breadth // width)
    with k.loop(whole) as which, k.vector_loop(width) as at:
        visit(which, at)
    with k.short_loop(breadth - whole * width) as at:
        visit(whole, at)


def _pack_left(strip: _Strip, left: Array, corner: Sequence[UOp], lines: UOp, by_rows: bool) -> Matrix:
    """As rows."""
    k, (*batch, top), per_word = strip.k, corner, strip.per_word
    if by_rows:
        memory, pitch = k.scratch(strip.dtype, TALLEST * strip.row_pitch * per_word), strip.row_pitch * per_word
        with k.loop(lines) as line:
            with k.short_loop(strip.count) as at:
                memory[line * pitch + at] = strip.stored(left[*batch, top + line, strip.start + at])
            register_tiles.clear(k, memory, line * pitch + strip.count, strip.steps * per_word - strip.count)
        return memory, 0, pitch, per_word
    memory, pitch = k.scratch(dtypes.float32, TALLEST * strip.row_pitch), strip.row_pitch
    with strips(k, 0, strip.steps, k.lanes) as (step, _), strips(k, 0, lines, RUN) as (first, count):

        def read(lane: UOp, line: UOp) -> UOp:
            return strip.word(step + lane, lambda at: left[*batch, top + first + line, at])

        register_tiles.fill(k, memory, first * pitch + step, count, dtypes.float32, read, pitch)
    return memory, 0, pitch, 1


def _pack_right(strip: _Strip, right: Array, corner: Sequence[UOp], breadth: UOp, by_rows: bool) -> Memory:
    """As panels."""
    k, (*batch, edge), pitch, width = strip.k, corner, strip.panel_pitch, panel_width(strip.k.lanes)
    panels = k.scratch(dtypes.float32, WIDEST // width * pitch)

    def place(column: UOp) -> UOp:
        return k.settle(column // width * pitch + column % width)

    if by_rows:
        last_vector = place((breadth - 1) & -k.lanes)
        with k.loop(strip.steps) as step:

            def copy(which: UOp, at: UOp) -> None:
                word = strip.word(step, lambda row: right[*batch, row, edge + which * width + at])
                panels[which * pitch + step * width + at] = word

            panels[last_vector + step * width] = k.join([0.0] * k.lanes)  # stale subnormal values would be slow
            _across(k, breadth, copy)
        return panels
    with strips(k, 0, breadth, k.lanes) as (first, _):

        def read(lane: UOp, at: UOp) -> UOp:
            return strip.stored(right[*batch, strip.start + at, edge + (first + lane).minimum(breadth - 1)])

        register_tiles.fill(k, panels, place(first), strip.steps, strip.dtype, read, values=strip.count)
    return panels


def _prefetch(k: CpuKernel, array: Array, corner: Sequence[Index], by_rows: bool, number: UOp) -> None:
    """The `number`th run of 64 neighbours in a square of 256 by 256 values."""
    place = k.settle((number >> 2) * array.strides[-2 if by_rows else -1] + (number & 3) * 64 + array.position(corner))
    for at in range(0, 64, 4 * CACHE_LINE // array.format.stored.itemsize):
        k.prefetch(array.memory, place + at, far=True)


@fusable(any_batch=(1, 2))
@for_any_size
def packed_tiles(
    k: CpuKernel,
    out: Array,
    left: Array,
    right: Array,
    height: UOp,
    panels: UOp,
    *,
    by_rows: tuple[bool, bool],
    unit: Unit,
    in_place: bool,
    keep: bool = False,
) -> None:
    """A piece of work is `height` rows of some `panels` of columns. With `keep`, the result is added to.

    `by_rows` says how each operand is stored. If the unit can read the left one as it is, that stays `in_place`.
    """
    (*batch_shape, rows, columns), size_k, width = out.shape, left.shape[-1], panel_width(k.lanes)
    span, pitch = k.settle(panels * width), (TALLEST + 1) * width
    tiles = (span + columns - 1) // span, (height + rows - 1) // height
    with k.parallel([*batch_shape, *tiles]) as (*batch, across, down):
        sums = k.scratch(dtypes.float32, WIDEST // width * pitch)
        top, edge = k.settle(down * height), k.settle(across * span)
        lines, breadth = k.settle((rows - top).minimum(height)), k.settle((columns - edge).minimum(span))
        with k.tile_registers(unit == "amx"), strips(k, 0, size_k, RUN) as (start, depth):
            strip = _Strip(k, unit, start, depth)
            if in_place:
                other = *matrix(left, (*batch, top, start))[:3], strip.per_word if by_rows[0] else left.strides[-1]
            else:
                other = _pack_left(strip, left, (*batch, top), lines, by_rows[0])
            memory = _pack_right(strip, right, (*batch, edge), breadth, by_rows[1])
            with k.loop((breadth + width - 1) // width) as which:

                def fetch(group: UOp, stretch: UOp) -> None:
                    """The next strip of both operands, and after the last one the results."""
                    earlier = which * ((lines + LINES - 1) // LINES) + group
                    number = k.settle(earlier * (RUN // strip.per_word // STRETCH) + stretch)
                    with k.when((number < 4 * RUN) & (start + RUN < size_k)):
                        _prefetch(k, left, (*batch, top, start + RUN), by_rows[0], number)
                        _prefetch(k, right, (*batch, start + RUN, edge), by_rows[1], number)
                    with k.when((number < 4 * lines) & (start + RUN >= size_k)):
                        _prefetch(k, out, (*batch, top, edge), True, number)

                first, used = k.settle(which * strip.panel_pitch), (breadth - which * width).minimum(width)
                operands = sums, register_tiles.Panel(memory, first, strip.steps, used), other, lines, start > 0
                if unit == "amx":
                    register_tiles.multiply_tiles(k, *operands, origin=which * pitch)
                else:
                    register_tiles.multiply(k, *operands, strip.per_word, fetch, origin=which * pitch)
        with k.loop(lines) as line:

            def write(which: UOp, at: UOp) -> None:
                index, total = (*batch, top + line, edge + which * width + at), sums[which * pitch + line * width + at]
                out[index] = out[index] + total if keep else total

            _across(k, breadth, write)
