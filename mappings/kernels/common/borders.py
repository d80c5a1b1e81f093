"""A copy with a border around it."""

import functools
import operator
from typing import Any

from tinygrad import UOp

from torchless.mappings.language.fusable import fusable, interleaving
from torchless.mappings.language.kernel import Array, Index, Kernel
from torchless.mappings.language.pairs import Value

_RUN, _ROWS = 4096, 16  # in a piece of work


def _inside(coordinate: UOp, length: Index, mode: str) -> UOp:
    """No border is wider than what it repeats."""
    if mode == "reflect":
        return (coordinate < length).where(coordinate.maximum(-coordinate), -coordinate + (length - 1) * 2)
    if mode == "circular":
        return (coordinate < 0).where(coordinate + length, (coordinate < length).where(coordinate, coordinate - length))
    return coordinate.maximum(0).minimum(length - 1)


@interleaving
@fusable(reads_once=(1,))
def pad(k: Kernel, out: Array, source: Array, filling: Value, *before: Index, mode: str) -> None:
    """Of the last dimensions, one for each of `before`. Only a `constant` border holds the `filling`.

    A `circular` result may end before the source does, which rolls it.
    """
    (*batch_shape, rows, _), lengths, height = out.shape, source.shape[-len(before) :], 1 if k.on_gpu else _ROWS
    with (
        k.tiles([*batch_shape, (rows + height - 1) // height, out.shape[-1]], _RUN) as ((*batch, band), start, count),
        k.loop((rows - band * height).minimum(height)) as down,
    ):
        outer = (*batch, k.settle(band * height + down))
        kept = outer[: len(outer) + 1 - len(before)]
        shifted = [k.settle(at - margin) for at, margin in zip(outer[len(kept) :], before)]
        row = *kept, *(k.settle(_inside(at, length, mode)) for at, length in zip(shifted, lengths))
        # The run has a part before the source's row, one within it, and one after it.
        low = k.settle((-start + before[-1]).maximum(0).minimum(count))
        within: Any = (-start + before[-1] + lengths[-1]).minimum(count).maximum(low) - low
        if mode == "constant" and shifted:
            within = functools.reduce(operator.and_, map(UOp.eq, shifted, row[len(kept) :])).where(within, 0)
        within = k.settle(within)
        with k.short_loop(within) as step:
            out[*outer, start + low + step] = source[*row, start + low + step - before[-1]]
        if mode == "circular":  # its borders may be long
            for first, length, turns in ((start, low, 1), (start + low + within, -low - within + count, -1)):
                with k.short_loop(length) as step:
                    out[*outer, first + step] = source[*row, first + step - before[-1] + lengths[-1] * turns]
            return
        with (k.short_loop if mode == "constant" else k.plain_loop)(-within + count) as step:
            at = k.settle((step < low).where(step, step + within) + start)
            is_constant, column = mode == "constant", _inside(at - before[-1], lengths[-1], mode)
            out[*outer, at] = filling if is_constant else source[*row, column]
