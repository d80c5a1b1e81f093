"""Reductions that pass twice over the last dimension, while it is in the cache. `source` alone has that dimension."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

from tinygrad import UOp, dtypes
from tinygrad.dtype import DType

from torchless.mappings.elementwise.elementary import exp, log
from torchless.mappings.kernels.common.reduce_loops import attains, reversed_order
from torchless.mappings.language.declare import pointwise
from torchless.mappings.language.fusable import interleaving
from torchless.mappings.language.kernel import Array, Index, Kernel

LONGEST = 1 << 18
SHORT, _ROWS = 32, 32


@interleaving
def locate(k: Kernel, value: Array, place: Array, source: Array, *, kind: str) -> None:
    """The `max` or `min`, and its first position. Finding one and then the other lets both passes vectorise."""
    dtype, width = value.format.opmath, source.shape[-1:]
    flip = reversed_order if kind == "min" else lambda each: each
    with k.parallel(value.shape) as row:
        extreme = k.settle(flip(k.fold("max", dtype, width, lambda at: flip(source[*row, at]))))

        def candidate(at: UOp) -> UOp:
            return attains(source[*row, at], extreme).where(at.cast(dtypes.int32), LONGEST)

        value[row], place[row] = extreme, k.fold("min", dtypes.int32, width, candidate).cast(dtypes.int64)


@interleaving
def logsumexp(k: Kernel, out: Array, source: Array) -> None:
    dtype, width = out.format.opmath, source.shape[-1:]
    with k.parallel(out.shape) as row:
        top = _finite_top(k, source, row, dtype)
        out[row] = log(k.fold("sum", dtype, width, lambda at: exp(source[*row, at] - top))) + top


def _finite_top(k: Kernel, source: Array, row: tuple[UOp, ...], dtype: DType) -> UOp:
    top = k.fold("max", dtype, source.shape[-1:], lambda at: source[*row, at])
    return k.settle((top.abs() < math.inf).where(top, 0))


@contextlib.contextmanager
def _short_rows(k: Kernel, source: Array, dtype: DType) -> Iterator[tuple[Callable[[UOp], Any], Index, Any, Any, Any]]:
    """Rows of up to `SHORT` values fill no vector, so those of several rows are laid end to end for `exp`.

    Yields the index of a row, how many there are, the exponentials of their gaps, their maxima and their sums.
    """
    *rows, width = source.shape
    with k.tiles(rows, _ROWS) as (index, start, count):
        terms, tops, sums = k.scratch(dtype, _ROWS * SHORT), k.scratch(dtype, _ROWS), k.scratch(dtype, _ROWS)
        with k.plain_loop(count) as row:
            tops[row] = top = _finite_top(k, source, (*index, start + row), dtype)
            with k.plain_loop(width) as at:
                terms[row * width + at] = source[*index, start + row, at] - top
        with k.short_loop(count * width) as at:
            terms[at] = exp(terms[at])
        with k.plain_loop(count) as row:
            sums[row] = k.fold("sum", dtype, [width], lambda at: terms[row * width + at])
        yield lambda row: (*index, start + row), count, terms, tops, sums


def logsumexp_of_short(k: Kernel, out: Array, source: Array) -> None:
    with _short_rows(k, source, out.format.opmath) as (index, count, _, tops, sums), k.short_loop(count) as row:
        out[index(row)] = log(sums[row]) + tops[row]


def softmax_of_short(k: Kernel, out: Array, source: Array, *, logarithm: bool) -> None:
    width = source.shape[-1]
    with _short_rows(k, source, out.format.opmath) as (index, count, terms, tops, sums):
        with k.short_loop(count) as row:
            total = sums[row]
            total = ((total > 0) & (total < math.inf)).where(total, math.nan)  # of a row whose maximum is not finite
            sums[row] = log(total) if logarithm else 1 / total
        with k.plain_loop(count) as row, k.short_loop(width) as at:
            gap = k.settle(source[*index(row), at] - tops[row])
            out[*index(row), at] = gap - sums[row] if logarithm else terms[row * width + at] * sums[row]


@pointwise(kinds="f")
def logsumexp_backward(gradient: UOp, input: UOp, result: UOp) -> UOp:
    return gradient * exp(input - result)
