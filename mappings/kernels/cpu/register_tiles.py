"""The register-blocked GEMM micro-kernel, as in BLIS, and the packing of its panels.

One operand is packed into a panel: a few vectors for each step of k. The other is broadcast from where it lies, a value
at a time, so a weight is never copied. Each of its lines (rows or columns) gives one line of sums as wide as the panel.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from tinygrad import UOp, dtypes
from tinygrad.dtype import DType

from torchless.mappings.language.cpu_kernel import CpuKernel, Matrix
from torchless.mappings.language.iteration import strips
from torchless.mappings.language.kernel import Index, Memory

Unit = Literal["fma", "bf16 dot", "int8 dot", "amx"]
"""What multiplies: float32 vectors, vectors of bfloat16 pairs or of bytes in fours, or AMX's tile registers."""
LINES = 6  # whose accumulators stay in registers together
STRETCH = 16  # steps of k between prefetches
CACHE_LINE = 16  # words
AMX_ROWS = 16  # rows of a tile register, and words in each
RUN = 256  # steps that `fill` transposes together


def panel_width(lanes: int) -> int:
    """With the vectors of a step and one broadcast value, the sums fill 32 registers or 16."""
    return lanes * (2 if lanes == 8 else 4)


class Panel(NamedTuple):
    memory: Memory
    start: Index
    steps: Index
    used: Index  # of its width. Sums beyond that are undefined


def transposed(k: CpuKernel, vectors: Sequence[UOp]) -> list[UOp]:
    """Transposes each square block of 4, 8 or 16 vectors, by the shuffles that CPUs have instructions for."""
    lanes, rows = k.lanes, list(vectors)

    def in_fours(two: Sequence[UOp], *picks: int) -> UOp:
        return k.shuffle(two[0], two[1], [first + pick for first in range(0, lanes, 4) for pick in picks])

    for at in range(0, len(rows), 4):
        halves = rows[at : at + 2], rows[at + 2 : at + 4]
        pairs = [[in_fours(two, low, lanes + low, low + 1, lanes + low + 1) for two in halves] for low in (0, 2)]
        quads = [in_fours(two, low, low + 1, lanes + low, lanes + low + 1) for two in pairs for low in (0, 2)]
        rows[at : at + 4] = quads
    for gap in (gap for gap in (4, 8) if gap < len(rows)):
        lower = [lane + (lanes - gap) * bool(lane & gap) for lane in range(lanes)]
        for at in (at for at in range(len(rows)) if not at & gap):
            pair = rows[at], rows[at + gap]
            rows[at], rows[at + gap] = k.shuffle(*pair, lower), k.shuffle(*pair, [pick + gap for pick in lower])
    return rows


def multiply(
    k: CpuKernel,
    sums: Memory,
    panel: Panel,
    other: Matrix,
    lines: Index,
    resume: UOp | None = None,
    per_word: int = 1,
    hint: Callable[[UOp, UOp], None] | None = None,
    origin: Index = 0,
    height: int = LINES,
) -> None:
    """`other` is (lines, steps). `sums` has room from `origin` on for a multiple of `height`. `resume` adds to it.

    With 2 or 4 `per_word`, a value is a word of two bfloat16, or of four bytes whose sums are the bits of int32.
    `hint` gets the numbers of each group of lines and each stretch of steps, and prefetches a little of what the next
    call will read. With eight lanes that costs more than it gains, and is left out.
    """
    (memory, corner, line_stride, step_stride), lanes, width = other, k.lanes, panel_width(k.lanes)
    lines, used, steps = (k.settle(size, k.index_dtype) for size in (lines, panel.used, panel.steps))
    base, dot = k.settle(origin, k.index_dtype), {2: k.bf16_dot, 4: k.int8_dot}.get(per_word)
    summed = dtypes.int32 if per_word == 4 else dtypes.float32

    def word(position: UOp) -> UOp:
        return memory[position] if memory.dtype == dtypes.float32 else k.split(k.vector(memory, position, 1))[0]

    def tile(group: UOp, starts: list[UOp], offset: Index, vectors: int) -> None:
        accumulators = k.scratch(dtypes.float32, height * vectors * lanes)
        kept, first = k.settle(base + group * (height * width) + offset), k.settle(panel.start + offset, k.index_dtype)
        places = [[(line * vectors + at) * lanes for at in range(vectors)] for line in range(height)]
        homes = {place: line * width + at * lanes for line, row in enumerate(places) for at, place in enumerate(row)}
        for place in homes:
            accumulators[place] = k.join([0.0] * lanes)

        def take(step: UOp) -> None:
            values = [k.vector(panel.memory, first + step * width + at * lanes) for at in range(vectors)]
            for start, row in zip(starts, places):
                factor = k.join([word(k.settle(start + step * step_stride))] * lanes)
                for place, value in zip(row, values):
                    total = k.vector(accumulators, place)
                    accumulators[place] = dot(total, value, factor) if dot else value * factor + total

        if lanes == 8:  # with AVX2, prefetched lines would evict those in use from an eight-way L1
            with k.loop(steps) as step:
                if height < LINES:  # so few lines take the panel as fast as memory gives it
                    k.prefetch(panel.memory, first + (step + STRETCH) * width)
                take(step)
        else:
            with k.loop((steps + STRETCH - 1) // STRETCH) as stretch:
                done = k.settle(stretch * STRETCH)
                if hint is not None and vectors * lanes == width:
                    for start in starts:
                        k.prefetch(memory, start + height * line_stride + done * step_stride)
                    hint(group, stretch)
                with k.loop((steps - done).minimum(STRETCH)) as more:
                    take(k.settle(done + more))
        if resume is not None:
            with k.when(resume):
                for place, home in homes.items():
                    new, old = k.vector(accumulators, place), k.vector(sums, kept + home)
                    accumulators[place] = (new.bitcast(summed) + old.bitcast(summed)).bitcast(dtypes.float32)
        for place, home in homes.items():
            sums[kept + home] = k.vector(accumulators, place)

    with k.loop((lines + height - 1) // height) as group:
        starts = [k.settle((group * height + at).minimum(lines - 1) * line_stride + corner) for at in range(height)]
        cover(k, used, functools.partial(tile, group, starts))


def cover(k: CpuKernel, used: UOp, tile: Callable[[Index, int], None]) -> None:
    """Calls `tile(offset, vectors)` so as to cover what is `used` of a panel's width."""
    lanes, width = k.lanes, panel_width(k.lanes)
    is_full = k.settle(used > width - lanes)
    with k.when(is_full):
        tile(0, width // lanes)
    left = k.settle(is_full.where(0, (used + lanes - 1) // lanes), k.index_dtype)
    if width > 2 * lanes:
        with k.when(left > 1):
            tile(0, 2)
    with k.when((left & 1) > 0):
        tile((left - 1) * lanes, 1)


def multiply_tiles(
    k: CpuKernel,
    sums: Memory,
    panel: Panel,
    other: Matrix,
    lines: UOp,
    resume: UOp,
    fetch: UOp | None = None,
    origin: Index = 0,
) -> None:
    """`multiply` by AMX, in whole squares of two by two tiles. With `fetch`, `other` is not yet cached."""
    (memory, corner, stride, step_stride), width, side = other, panel_width(k.lanes), 2 * AMX_ROWS
    with k.loop((lines + side - 1) // side) as group, k.loop((panel.used + side - 1) // side) as half:
        kept, first = k.settle(group * (side * width) + half * side + origin), k.settle(group * side * stride + corner)
        homes = [kept + (down * width + across) * AMX_ROWS for down in range(2) for across in range(2)]
        for register in range(4):
            k.clear_tile(register)
        with k.when(resume):
            for register, home in enumerate(homes):
                k.load_tile(register, sums, home, width)
        with k.loop(panel.steps // AMX_ROWS) as block:
            step = k.settle(block * AMX_ROWS)
            for at in range(2):
                k.load_tile(4 + at, memory, first + at * AMX_ROWS * stride + step * step_stride, stride)
                k.load_tile(6 + at, panel.memory, panel.start + step * width + half * side + at * AMX_ROWS, width)
            for register in range(4):
                k.multiply_tiles(register, 4 + register // 2, 6 + register % 2)
            if fetch is not None:
                with k.when(fetch):
                    ahead = k.settle(first + (half * AMX_ROWS + side) * stride + step)
                    for line in range(AMX_ROWS):
                        k.prefetch(memory, ahead + line * stride, far=True)
        for register, home in enumerate(homes):
            k.store_tile(register, sums, home, width)


def clear(k: CpuKernel, memory: Memory, first: UOp, count: UOp) -> None:
    """The few values that fill up a word, or a row of a tile register."""
    if memory.dtype.itemsize < 4:
        with k.short_loop(count) as at:
            memory[first + at] = 0


def fill(
    k: CpuKernel,
    panel: Memory,
    first: Index,
    count: Index,
    dtype: DType,
    read: Callable[[UOp, UOp], UOp],
    pitch: int = 0,
    values: UOp | None = None,
) -> None:
    """One vector in each of `count` steps, at most `RUN`, from `read(lane, at)`. Narrow values share a word.

    The steps up to the next multiple of the lanes are overwritten too. They are a panel's width apart, or `pitch`.
    If only so many `values` can be read, zeros follow them.
    """
    lanes, per_word, pitch = k.lanes, 4 // dtype.itemsize, pitch or panel_width(k.lanes)
    rows = k.scratch(dtype, lanes * RUN * per_word)
    with k.loop(lanes) as lane:
        with k.short_loop(count * per_word if values is None else values) as at:
            rows[lane * (RUN * per_word) + at] = read(lane, at)
        if values is not None:
            clear(k, rows, lane * (RUN * per_word) + values, count * per_word - values)
    with k.loop((count + lanes - 1) // lanes) as block:
        square = [k.vector(rows, (lane * RUN + block * lanes) * per_word) for lane in range(lanes)]
        corner = k.settle(block * (lanes * pitch) + first)
        for step, vector in enumerate(transposed(k, square)):
            panel[corner + step * pitch] = vector


def drain(
    k: CpuKernel,
    sums: Memory,
    used: UOp,
    lines: Index,
    most: int,
    write: Callable[[UOp, UOp, UOp], None],
    origin: Index = 0,
) -> None:
    """Calls `write(place in the panel, line, sum)`, along the lines. `sums` has room for `most`, in whole vectors."""
    lanes, by_lane = k.lanes, k.scratch(dtypes.float32, k.lanes * most)
    with strips(k, 0, used, lanes) as (first, count):
        with k.loop((lines + lanes - 1) // lanes) as block:
            corner = k.settle(first + origin)
            square = [k.vector(sums, (block * lanes + at) * panel_width(lanes) + corner) for at in range(lanes)]
            for at, values in enumerate(transposed(k, square)):
                by_lane[at * most + block * lanes] = values
        with k.loop(count) as lane, k.short_loop(lines) as line:
            write(first + lane, line, by_lane[lane * most + line])
