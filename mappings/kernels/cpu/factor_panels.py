"""The unblocked steps of the Cholesky, LU and QR factorisations, with LAPACK's conventions.

Each overwrites a block that is stored by columns. `first` is the position of its first column in the whole matrix.
"""

import functools
import math
from typing import Any

from tinygrad import UOp

from torchless.mappings.kernels.cpu.block_updates import add_multiple, conjugate, constant, dot, settled
from torchless.mappings.language.cpu_kernel import CpuKernel
from torchless.mappings.language.fusable import for_any_size
from torchless.mappings.language.kernel import Array
from torchless.mappings.language.pairs import Value, from_parts, parts, select
from torchless.mappings.math.floats import bits, flip_sign, magnitude, precision


def _size(value: Value) -> UOp:
    """LAPACK's measure of a pivot, as bits. They have the order of the values, with NaN last."""
    return bits(functools.reduce(UOp.__add__, map(magnitude, parts(value))))


def _squared(value: Value) -> UOp:
    return functools.reduce(UOp.__add__, (part * part for part in parts(value)))


def _from_real(like: Array, real: UOp) -> Any:
    return from_parts([real, real.const_like(0)][: like.format.parts])


def _divide_below(k: CpuKernel, block: Array, batch: Any, row: UOp, column: UOp, divisor: Value) -> None:
    divisor = settled(k, divisor)
    with k.short_loop(-row + block.shape[-2] - 1) as step:
        index = *batch, row + 1 + step, column
        block[index] = block[index] / divisor


@for_any_size
def cholesky_panel(k: CpuKernel, block: Array, info: Array, first: UOp) -> None:
    """The block ends with the square on the diagonal, above which it is cleared. A failure stops the factorisation."""
    *batch_shape, rows, columns = block.shape
    with k.parallel(batch_shape) as batch:
        with k.when(first < 1):
            info[*batch] = UOp.const(0, info.format.opmath)
        with k.plain_loop(columns) as column:
            row = k.settle(first + column)
            with k.short_loop(row) as above:
                block[*batch, above, column] = constant(block, 0)
            with k.when(info[*batch] < 1):
                with k.plain_loop(column) as known:
                    weight = -conjugate(block[*batch, row, known])
                    add_multiple(k, block, (*batch, column), lambda at: block[*batch, at, known], weight, row, rows)
                square = parts(block[*batch, row, column])[0]
                with k.when(square > 0):
                    block[*batch, row, column] = _from_real(block, root := k.settle(square.sqrt()))
                    _divide_below(k, block, batch, row, column, root)
                with k.when((square > 0).logical_not()):
                    info[*batch] = (row + 1).cast(info.format.opmath)


@for_any_size
def lu_panel(k: CpuKernel, block: Array, pivots: Array, info: Array, first: UOp, *, pivot: bool) -> None:
    """The block starts on the diagonal. Rows are swapped only within it."""
    (*batch_shape, rows, columns), integer = block.shape, info.format.opmath
    with k.parallel(batch_shape) as batch:
        with k.when(first < 1):
            info[*batch] = UOp.const(0, integer)
        with k.plain_loop(columns) as column:
            chosen = column
            if pivot:
                left, whole = k.settle(-column + rows), precision(parts(constant(block, 0))[0]).integer

                def size(step: UOp) -> UOp:
                    return _size(block[*batch, column + step, column])

                largest = k.fold("max", whole, [left], size)
                found = k.fold(
                    "min", integer, [left], lambda at: size(at).eq(largest).where(at.cast(integer), integer.max)
                )
                chosen = k.settle(column + found.cast(k.index_dtype).minimum(left - 1))
                with k.plain_loop(columns) as each:
                    here, there = (*batch, column, each), (*batch, chosen, each)
                    block[here], block[there] = block[there], block[here]
            pivots[*batch, column] = (first + chosen + 1).cast(integer)
            leading = block[*batch, column, column]
            with k.when(_size(leading).ne(0)):
                _divide_below(k, block, batch, column, column, leading)
            with k.when(_size(leading).eq(0) & (info[*batch] < 1)):
                info[*batch] = (first + column + 1).cast(integer)
            with k.plain_loop(-column + columns - 1) as step:
                later = k.settle(column + 1 + step)
                weight = block[*batch, column, later]
                with k.short_loop(-column + rows - 1) as down:
                    # Without FMA. The product's rounding is what leaves an exact zero for [[1, 2], [3, 6]].
                    row = column + 1 + down
                    block[*batch, row, later] = block[*batch, row, later] - settled(
                        k, block[*batch, row, column] * weight
                    )


@for_any_size
def swap_rows(k: CpuKernel, block: Array, pivots: Array, first: UOp) -> None:
    """The block has all the rows, and the pivots are those from row `first` on."""
    (*batch_shape, _, columns), swaps = block.shape, pivots.shape[-1]
    with k.tiles([*batch_shape, columns], 4) as (batch, start, count), k.plain_loop(swaps) as step:
        chosen = k.settle(pivots[*batch, step].cast(k.index_dtype) - 1)
        with k.plain_loop(count) as column:
            here, there = (*batch, first + step, start + column), (*batch, chosen, start + column)
            block[here], block[there] = block[there], block[here]


def _reflect(k: CpuKernel, out: Array, packed: Array, batch: Any, column: UOp, step: UOp, tau: Value) -> None:
    """Multiplies a column by I - tau v v^H, where v is the Householder vector of that step."""
    rows, top = out.shape[-2], out[*batch, step, column]

    def term(down: UOp) -> Any:
        return conjugate(packed[*batch, step + 1 + down, step]) * out[*batch, step + 1 + down, column]

    weight = settled(k, -tau * (top + dot(k, out, k.settle(-step + rows - 1), term)))
    out[*batch, step, column] = top + weight
    add_multiple(k, out, (*batch, column), lambda row: packed[*batch, row, step], weight, step + 1, rows)


@for_any_size
def qr_panel(k: CpuKernel, block: Array, taus: Array) -> None:
    """The block starts on the diagonal, and gets R and the Householder vectors without their leading 1."""
    (*batch_shape, rows, columns), real = block.shape, block.format.opmath
    with k.parallel(batch_shape) as batch, k.plain_loop(taus.shape[-1]) as column:
        head, below = block[*batch, column, column], k.settle(-column + rows - 1)

        def tail(step: UOp) -> Any:
            return block[*batch, column + 1 + step, column]

        largest = k.fold("max", _size(head).dtype, [below], lambda step: _size(tail(step))).maximum(0)
        is_real = _size(parts(head)[1]).eq(0) if block.format.parts > 1 else True
        taus[*batch, column] = constant(block, 0)
        with k.when((largest.eq(0) & is_real).logical_not()):
            # Scaled by a power of two, so that the squares neither overflow nor vanish.
            limits = precision(parts(head)[0])
            exponent = (largest.maximum(_size(head)) >> limits.mantissa).maximum(1).minimum(2 * limits.bias - 1)
            scale = k.settle(((-exponent + 2 * limits.bias) << limits.mantissa).bitcast(real))
            squares = k.fold("sum", real, [below], lambda step: _squared(tail(step) * scale))
            diagonal = k.settle(-flip_sign((squares + _squared(head * scale)).sqrt() / scale, parts(head)[0]))
            taus[*batch, column] = tau = settled(k, (-head + diagonal) / diagonal)
            _divide_below(k, block, batch, column, column, head - diagonal)
            block[*batch, column, column] = _from_real(block, diagonal)
            with k.plain_loop(-column + columns - 1) as step:
                _reflect(k, block, block, batch, k.settle(column + 1 + step), column, conjugate(tau))


@for_any_size
def reflect_identity(k: CpuKernel, out: Array, packed: Array, taus: Array) -> None:
    """Q from the results of `qr_panel`, a column at a time."""
    *batch_shape, rows, columns = out.shape
    with k.parallel([*batch_shape, columns]) as (*batch, column):
        with k.short_loop(rows) as row:
            out[*batch, row, column] = select(row.eq(column), constant(out, 1), constant(out, 0))
        with k.plain_loop(count := k.settle((column + 1).minimum(taus.shape[-1]))) as done:
            _reflect(k, out, packed, batch, column, step := k.settle(count - 1 - done), taus[*batch, step])


@for_any_size
def unit_lower(k: CpuKernel, out: Array, *packed: Array) -> None:
    """Ones on the diagonal, and below it the values of `packed`, if that is given. The rest is zero."""
    *batch_shape, rows, columns = out.shape
    with k.parallel([*batch_shape, columns]) as (*batch, column), k.short_loop(rows) as row:
        rest = select(row.eq(column), constant(out, 1), constant(out, 0))
        out[*batch, row, column] = select(row > column, packed[0][*batch, row, column], rest) if packed else rest


@for_any_size
def upper_triangle(k: CpuKernel, out: Array, packed: Array) -> None:
    *batch_shape, rows, columns = out.shape
    with k.parallel([*batch_shape, columns]) as (*batch, column), k.short_loop(rows) as row:
        out[*batch, row, column] = select(row > column, constant(out, 0), packed[*batch, row, column])


@for_any_size
def signed_diagonal(k: CpuKernel, out: Array, factors: Array, pivots: Array) -> None:
    """U's diagonal, negated for each swap, so that its product is the determinant."""
    with k.parallel(out.shape[:-1]) as batch, k.plain_loop(out.shape[-1]) as at:
        value = factors[*batch, at, at]
        out[*batch, at] = select(pivots[*batch, at].cast(k.index_dtype).eq(at + 1), value, -value)


@for_any_size
def invert_taus(k: CpuKernel, overlaps: Array, taus: Array, *, conjugates: bool) -> None:
    """Puts 1 / tau on the diagonal. Infinity stands for a reflection that changes nothing."""
    with k.parallel(taus.shape[:-1]) as batch, k.plain_loop(taus.shape[-1]) as at:
        tau = conjugate(taus[*batch, at], conjugates)
        overlaps[*batch, at, at] = select(_size(tau).eq(0), constant(taus, math.inf), constant(taus, 1) / tau)
