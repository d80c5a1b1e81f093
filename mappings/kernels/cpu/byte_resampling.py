"""Separable resampling of uint8 images in fixed point: along the rows, and then down the columns.

A piece of work is a strip of the result's columns. Rows are transposed a block at a time, so that a weight serves a
whole vector, and wait in a ring buffer for the second pass. Both passes read words that hold two neighbours as int16,
the first at an even position, and take two taps at a time.

A table has a column for each result: its first source, its count of taps, and then for each tap a word with the weight
before it and its own. Weights beyond the band are zero.
"""

import math
from collections.abc import Callable

from tinygrad import UOp, dtypes

from torchless.mappings.kernels.cpu.register_tiles import transposed
from torchless.mappings.language.cpu_kernel import CpuKernel
from torchless.mappings.language.kernel import Array, Index, Memory

STRIP = 256  # bytes of each of the result's rows, at most
BLOCK = 32  # rows that are transposed together
SPAN = 6144  # bytes of a source's row that a strip may read
RING = 1 << 15  # values in the ring buffer
_AHEAD = 16  # rows of the result that are prefetched, since a strip walks down them
_ROOM = SPAN + 192  # for rounding up. No multiple of 512, so that rows share no cache set


def _words(k: CpuKernel, memory: Memory, position: Index) -> UOp:
    return k.vector(memory, position).bitcast(dtypes.int32)


def _filtered(k: CpuKernel, table: Array, result: UOp, taps: UOp, bits: UOp, read: Callable[[UOp], list[UOp]]) -> list:
    """Vectors of bytes, one to a word. `read` gives the vectors for the number of a pair of sources."""
    first, room = k.settle(table[0, result], k.index_dtype), max(BLOCK, 4 * k.lanes)
    totals, count = k.scratch(dtypes.float32, room), 0
    for place in range(0, room, k.lanes):
        totals[place] = k.join([((bits.const_like(1) << bits) >> 1).bitcast(dtypes.float32)] * k.lanes)
    with k.plain_loop((taps >> 1) + 1) as step:
        weights = k.join([table[step * 2 + 3 - (first & 1), result].bitcast(dtypes.float32)] * k.lanes)
        for count, pairs in enumerate(read(k.settle((first >> 1) + step)), 1):
            place = (count - 1) * k.lanes
            totals[place] = k.int16_dot(k.vector(totals, place), pairs, weights)
    values = [(_words(k, totals, at * k.lanes) >> bits).maximum(0) for at in range(count)]
    return [(value < 255).where(value, 255) for value in values]


def _pair_up(k: CpuKernel, pairs: Memory, slot: UOp, rows: Memory, span: UOp, pixel: int) -> None:
    """Transposes one row for each lane, and widens each two pixels to a word for each channel."""
    lanes, unit = k.lanes, math.lcm(2 * pixel, 4)
    columns = k.scratch(dtypes.float32, _ROOM // 4 * lanes)
    with k.loop((span + 4 * lanes - 1) // (4 * lanes)) as square:
        vectors = [k.vector(rows, row * _ROOM + square * (4 * lanes)) for row in range(lanes)]
        for at, words in enumerate(transposed(k, vectors)):
            columns[(square * lanes + at) * lanes] = words
    with k.plain_loop((span + unit - 1) // unit) as number:
        loaded = [_words(k, columns, (number * (unit // 4) + at) * lanes) for at in range(unit // 4)]
        values = [(loaded[at // 4] >> at % 4 * 8) & 255 for at in range(unit)]
        for word in range(unit // 2):
            low = word + word // pixel * pixel
            k.store_vector(pairs, (number * (unit // 2) + word) * BLOCK + slot, values[low] | values[low + pixel] << 16)


def resample(k: CpuKernel, out: Array, source: Array, across: Array, down: Array, *given: UOp, pixel: int) -> None:
    """`out` is (images, planes, rows, bytes), `source` is flat, and a `pixel` has that many bytes.

    `given` has the bytes of a strip, a multiple of 64, and the rows of the ring, a power of two. There follow the
    source's offset and three strides, and then each table's most taps and fractional bits.
    """
    strip, ring_rows, offset, image_stride, plane_stride, row_stride, *numbers = given
    across_taps, across_bits, down_taps, down_bits = numbers
    across_bits, down_bits = (k.settle(bits, dtypes.int32) for bits in (across_bits, down_bits))
    lanes, run = k.lanes, 4 * k.lanes

    def end_of(table: Array, result: Index) -> UOp:
        return k.settle(table[0, result] + table[1, result], k.index_dtype)

    with k.tiles([*out.shape[:2], out.shape[3]], strip) as ((image, plane), start, count):
        rows, pairs = k.scratch(dtypes.uint8, lanes * _ROOM), k.scratch(dtypes.float32, _ROOM // 2 * BLOCK)
        block, ring = k.scratch(dtypes.float32, STRIP * BLOCK // 2), k.scratch(dtypes.float32, RING // 2)
        spill, done = k.scratch(dtypes.uint8, run), k.scratch(k.index_dtype)
        width, left = k.settle(count), k.settle(across[0, start // pixel] & -2, k.index_dtype)
        span = k.settle((end_of(across, (start + count - 1) // pixel) - left) * pixel)
        height, runs = end_of(down, out.shape[2] - 1), k.settle((width + run - 1) // run)
        corner, last = k.settle(offset + image * image_stride + plane * plane_stride + left * pixel), ring_rows // 2 - 1

        def copy_row(lane: UOp, row: UOp) -> None:
            """By whole vectors, unless those would pass the end of the source."""
            first = k.settle(corner + row.minimum(height - 1) * row_stride)
            fits = k.settle(first + span + run <= source.shape[0])
            with k.plain_loop(fits.where((span + run - 1) // run, 0)) as at:
                k.prefetch(source.memory, first + BLOCK * row_stride + at * run, far=True)
                k.store_vector(rows, lane * _ROOM + at * run, k.vector(source.memory, first + at * run))
            with k.plain_loop(fits.where(0, span)) as at:
                rows[lane * _ROOM + at] = source[first + at]

        def along_rows(top: UOp) -> None:
            """Even rows and odd ones take turns by vector, and so do the four bytes of each word of the result."""
            with k.plain_loop(BLOCK // lanes) as number:
                with k.plain_loop(lanes) as lane:
                    copy_row(lane, top + (number & -2) * lanes + (number & 1) + lane * 2)
                _pair_up(k, pairs, k.settle(number * lanes), rows, span, pixel)
            with k.plain_loop(width) as byte:
                result = k.settle((start + byte).cast(dtypes.uint32) // pixel, k.index_dtype)
                origin = k.settle(start + byte - (result + (left >> 1)) * pixel)

                def read(pair: UOp) -> list[UOp]:
                    return [k.vector(pairs, (pair * pixel + origin) * BLOCK + at) for at in range(0, BLOCK, lanes)]

                values = _filtered(k, across, result, across_taps, across_bits, read)
                slot = k.settle((byte & -run) + (byte & 3) * lanes + ((byte & run - 1) >> 2))
                for at, (even, odd) in enumerate(zip(values[::2], values[1::2], strict=True)):
                    k.store_vector(block, slot * (BLOCK // 2) + at * lanes, even | odd << 16)
            with k.loops([runs * 4, BLOCK // 2 // lanes]) as (column, row):
                square = [k.vector(block, (column * lanes + at) * (BLOCK // 2) + row * lanes) for at in range(lanes)]
                for at, words in enumerate(transposed(k, square)):
                    ring[(((top >> 1) & last) + row * lanes + at) * strip + column * lanes] = words

        def down_columns(result: UOp, first: UOp) -> None:
            def read(pair: UOp) -> list[UOp]:
                return [k.vector(ring, (pair & last) * strip + first + at) for at in range(0, run, lanes)]

            values = _filtered(k, down, result, down_taps, down_bits, read)
            words = k.settle(values[0] | values[1] << 8 | values[2] << 16 | values[3] << 24)
            place, is_whole = k.settle(out.position((image, plane, result, start + first))), first + run <= width
            k.prefetch(out.memory, place + out.strides[2] * _AHEAD + run - 1)
            with k.when(is_whole):
                k.store_vector(out.memory, place, words)
            with k.when(~is_whole):
                k.store_vector(spill, 0, words)
                with k.plain_loop(width - first) as byte:
                    out.memory[place + byte] = spill[byte]

        done[0] = 0
        with k.loop(out.shape[2]) as result:
            with k.plain_loop((end_of(down, result) - done[0] + BLOCK - 1) >> BLOCK.bit_length() - 1):
                along_rows(done[0])
                done[0] = done[0] + BLOCK
            with k.plain_loop(runs) as number:
                down_columns(result, k.settle(number * run))
