"""A few rows times a matrix whose values are computed as they are read, such as a quantised weight."""

import contextlib
import itertools
import math
from collections.abc import Sequence
from typing import Any

from tinygrad import UOp, dtypes

from torchless.mappings.language.kernel import Array, Index, Kernel

LONGEST_UNROLLED = 8


def expanding_dots(
    k: Kernel, out: Array, left: Array, right: Array, *, height: int, block: tuple[int, ...], kept: tuple[bool, ...]
) -> None:
    """`right` is (bands of columns, blocks of the sum, *block), and `kept` marks a block's dimensions of columns.

    `left` is (height, blocks, *block), and `out` is (height, bands, *the kept sizes). A block's sizes are compiled in,
    so that the CPU vectorises along the last one and keeps its sums in registers.
    """
    (_on_gpu if k.on_gpu else _on_cpu)(k, out, left, right, height, block, kept)


def _among(values: Sequence[Any], kept: Sequence[bool], wanted: bool = True) -> list[Any]:
    return [value for value, is_kept in zip(values, kept) if is_kept == wanted]


def _on_gpu(
    k: Kernel, out: Array, left: Array, right: Array, height: int, block: Sequence[int], kept: Sequence[bool]
) -> None:
    with k.teams([out.shape[1], *_among(block, kept), height]) as (band, *column, row):

        def term(outer: UOp, *summed: UOp) -> UOp:
            sources = {True: iter(column), False: iter(summed)}
            index = [next(sources[is_kept]) for is_kept in kept]
            return left[row, outer, *index] * right[band, outer, *index]

        total = k.team_fold("sum", dtypes.float32, [left.shape[1], *_among(block, kept, False)], term)
        with k.leader():
            out[row, band, *column] = total


def _on_cpu(
    k: Kernel, out: Array, left: Array, right: Array, height: int, block: Sequence[int], kept: Sequence[bool]
) -> None:
    *runs, width = block
    columns = list(itertools.product(*map(range, _among(runs, kept))))
    starts = {place: at * width for at, place in enumerate(itertools.product(range(height), columns))}
    with k.parallel([out.shape[1]]) as (band,):
        sums = k.scratch(dtypes.float32, math.prod([len(starts), width]))
        for start in starts.values():
            with k.loop(width) as lane:
                sums[start + lane] = 0
        with k.loop(left.shape[1]) as outer, contextlib.ExitStack() as nest:
            choices: list[Sequence[Index]] = [
                range(size) if size <= LONGEST_UNROLLED else [nest.enter_context(k.loop(size))] for size in runs
            ]
            for run in itertools.product(*choices):
                with k.loop(width) as lane:
                    weight = right[band, outer, *run, lane]
                    for row in range(height):
                        at = starts[row, tuple(_among(run, kept))] + lane
                        sums[at] = left[row, outer, *run, lane] * weight + sums[at]
        for (row, column), start in starts.items():
            if kept[-1]:
                with k.loop(width) as lane:
                    out[row, band, *column, lane] = sums[start + lane]
            else:
                out[row, band, *column] = k.fold("sum", dtypes.float32, [width], lambda lane, at=start: sums[at + lane])
