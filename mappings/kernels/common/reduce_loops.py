"""Sums, products and extremes over dimensions. `out` has the input's shape, and a stride of 0 where it is reduced."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tinygrad import UOp, dtypes

from torchless.mappings.language import runs
from torchless.mappings.language.declare import gradient, pointwise
from torchless.mappings.language.fusable import fusable, interleaving
from torchless.mappings.language.kernel import Array, Fold, Index, Kernel
from torchless.mappings.language.pairs import Value, from_parts, parts

_TILE, _FEW = 384, 16
_COMBINE: dict[str, Callable[[UOp, UOp], UOp]] = {
    "sum": UOp.add,
    "product": UOp.mul,
    "max": UOp.maximum,
    "min": lambda first, second: (second < first).where(second, first),
}


def reversed_order(value: UOp) -> UOp:
    return -value if dtypes.is_float(value.dtype) else ~value


class _Totals:
    """A running result for each column of a tile. A sum of floats carries what rounding has lost, as Kahan's does."""

    def __init__(self, k: Kernel, kind: Fold, dtype: Any) -> None:
        width = 1 if k.on_gpu else _TILE
        self._kind, self.values = kind, k.scratch(dtype, width)
        self._neutral = {"sum": 0, "product": 1, "max": dtype.min, "min": dtype.max}[kind]
        self._lost = k.scratch(dtype, width) if kind == "sum" and dtypes.is_float(dtype) else None

    def clear(self, column: UOp) -> None:
        self.values[column] = self._neutral
        if self._lost is not None:
            self._lost[column] = 0

    def add(self, column: UOp, value: UOp) -> None:
        before, term = self.values[column], value if self._lost is None else value + self._lost[column]
        self.values[column] = after = _COMBINE[self._kind](before, term)
        if self._lost is not None:
            self._lost[column] = (after.abs() < math.inf).where(term - (after - before), 0)


@interleaving
@fusable(reads_once=(1,), takes_epilogue=True, by_blocks=True)
def reduce(k: Kernel, out: Array, source: Array, divisor: UOp | None = None, *, kind: str, long_rows: bool) -> None:
    """`kind` is a fold. Complex values can only be summed. `long_rows` is whether a thread block would be busy."""
    dtype = out.format.opmath
    # A minimum of integers must not be written as `~max(~x)`, which Intel's OpenCL compiler has got wrong.
    reverses = kind == "min" and not dtypes.is_int(dtype)
    fold: Any = "max" if reverses else kind
    flip = reversed_order if reverses else lambda value: value
    is_reduced = [isinstance(stride, int) and stride == 0 for stride in out.strides]
    kept_shape = [size for size, reduced in zip(out.shape, is_reduced, strict=True) if not reduced]
    reduced_shape = [size for size, reduced in zip(out.shape, is_reduced, strict=True) if reduced] or [1]
    origin = [0] * len(reduced_shape)

    def joined(kept: Sequence[Index], reduced: Sequence[Index]) -> tuple[Index, ...]:
        supplies = iter(kept), iter(reduced)
        return tuple(next(supplies[from_reduced]) for from_reduced in is_reduced)

    def term_of(part: int) -> Callable[[Value], UOp]:
        return lambda value: flip(parts(out.format.widen(value))[part])

    def term(kept: Sequence[Index], part: int) -> Callable[..., UOp]:
        return lambda *reduced: term_of(part)(source[joined(kept, reduced)])

    def finished(totals: Sequence[UOp]) -> Value:
        return from_parts([flip(total) if divisor is None else total / divisor for total in totals])

    components = range(out.format.parts)
    if is_reduced[-1] and (long_rows or not k.on_gpu):
        with k.blocks(kept_shape) as kept:
            read = source, lambda *reduced: joined(kept, reduced)
            totals = [runs.block_reduce(k, fold, dtype, reduced_shape, term_of(part), read) for part in components]
            with k.leader():
                out[joined(kept, origin)] = finished(totals)
        return
    # Neighbouring results read neighbouring values, so a tile of them advances together.
    with k.tiles(kept_shape or [1], _TILE) as (outer, start, count):
        for_each = [_Totals(k, fold, dtype) for _ in components]
        with k.loop(count) as column:
            for running in for_each:
                running.clear(column)
        with k.loops(reduced_shape[:-1]) as others:
            if k.on_gpu or fold != "sum":
                with k.loops([reduced_shape[-1], count]) as (row, column):
                    for part, running in enumerate(for_each):
                        running.add(column, term((*outer, start + column), part)(*others, row))
            else:  # a few rows are summed plainly, which is most of the work
                with k.loop((reduced_shape[-1] + _FEW - 1) // _FEW) as block:
                    for part, running in enumerate(for_each):
                        plain = k.scratch(dtype, _TILE)
                        with k.short_loop(count) as column:
                            plain[column] = 0
                        with k.loops([(reduced_shape[-1] - block * _FEW).minimum(_FEW), count]) as (row, column):
                            value = term((*outer, start + column), part)(*others, block * _FEW + row)
                            plain[column] = plain[column] + value
                        with k.short_loop(count) as column:
                            running.add(column, plain[column])
        with k.loop(count) as column:
            out[joined((*outer, start + column), origin)] = finished([running.values[column] for running in for_each])


@pointwise(result="bool")
def attains(input: UOp, extreme: UOp) -> UOp:
    """NaN is the extreme of any values that include it."""
    return input.eq(extreme) | input.ne(input)


@pointwise(kinds="fc", result="real")
def squared_distance(input: Value, centre: Any) -> UOp:
    first, *rest = parts(input - centre)
    return sum((part * part for part in rest), first * first)


@pointwise(kinds="f")
@gradient(lambda grad, result, input: result.eq(0).where(0, grad / (2 * result)))
def root(input: UOp) -> UOp:
    """The square root that ends a norm or a standard deviation, whose gradient at zero is zero."""
    return input.sqrt()
