"""BLAS's part in blocked factorisations: products and triangular solves that overwrite a block, real or complex."""

from collections.abc import Sequence
from typing import Any

from tinygrad import UOp

from torchless.mappings.kernels.cpu.register_tiles import LINES, panel_width
from torchless.mappings.language.cpu_kernel import CpuKernel
from torchless.mappings.language.fusable import for_any_size
from torchless.mappings.language.iteration import strips
from torchless.mappings.language.kernel import Array, Index
from torchless.mappings.language.pairs import Complex, Value, from_parts, parts

TALLEST_BYTES, DEEPEST = 1024, 128  # of a packed block, which stays in L2
LARGEST_TRIANGLE, _STRIP_BYTES = 64, 256  # a strip of right sides stays in L1


class _Scratch:
    """For an array's kind of values. Complex ones lie in two planes, so that they vectorise."""

    def __init__(self, k: CpuKernel, like: Array, count: int) -> None:
        self._planes = [k.scratch(like.format.opmath, count) for _ in range(like.format.parts)]

    def __getitem__(self, position: Index) -> Any:
        return from_parts([plane[position] for plane in self._planes])

    def __setitem__(self, position: Index, value: Value) -> None:
        for plane, part in zip(self._planes, parts(value), strict=True):
            plane[position] = part


def constant(like: Array, real: float) -> Any:
    return from_parts([UOp.const(part, like.format.opmath) for part in (real, 0.0)[: like.format.parts]])


def conjugate(value: Any, wanted: bool = True) -> Any:
    return value.conj() if wanted and isinstance(value, Complex) else value


def settled(k: CpuKernel, value: Value) -> Any:
    return from_parts([k.settle(part) for part in parts(value)])


def dot(k: CpuKernel, like: Array, count: Index, term: Any) -> Any:
    """The sum of `term(step)`."""
    folds = range(like.format.parts)
    return from_parts([k.fold("sum", like.format.opmath, [count], lambda at, i=i: parts(term(at))[i]) for i in folds])


def _itemsize(array: Array) -> int:
    return int(array.format.opmath.itemsize * array.format.parts)


def _is_by_columns(array: Array) -> bool:
    return isinstance(array.strides[-2], int) and array.strides[-2] == 1


@for_any_size
def multiply_block(
    k: CpuKernel,
    out: Array,
    left: Array,
    right: Array,
    height: UOp,
    breadth: UOp,
    is_lower: UOp,
    subtracts: UOp,
    *,
    conjugates: tuple[bool, bool],
) -> None:
    """Subtracts `left @ right` from `out`, which is stored by columns, or else assigns it.

    A piece of work is `height` by `breadth`. With `is_lower`, results above the diagonal are undefined.
    """
    (*batch_shape, rows, columns), zero = out.shape, constant(out, 0)
    width, tallest = panel_width(k.lanes) * 4 // _itemsize(out), TALLEST_BYTES // _itemsize(out)
    pieces = (breadth + columns - 1) // breadth, (height + rows - 1) // height
    with k.parallel([*batch_shape, *pieces]) as (*batch, across, down):
        panels, sums = _Scratch(k, out, tallest * DEEPEST), _Scratch(k, out, LINES * tallest)
        totals, lines = _Scratch(k, out, LINES * width), _Scratch(k, out, LINES * DEEPEST)
        top, edge = k.settle(down * height), k.settle(across * breadth)
        count = k.settle((rows - top).minimum(height))
        end = k.settle((edge + breadth).minimum((is_lower > 0).where(top + count, columns)).minimum(columns))
        whole, vectors = k.settle(count // width), k.settle((count + width - 1) // width)
        sign = k.settle((subtracts > 0).where(-1, 1).cast(out.format.opmath))

        def pack(start: UOp, panel: UOp, step: UOp, lane: UOp) -> None:
            value = conjugate(left[*batch, top + panel * width + lane, start + step], conjugates[0])
            panels[(panel * DEEPEST + step) * width + lane] = value * sign

        with k.when(end > edge), strips(k, 0, left.shape[-1], DEEPEST) as (start, steps):
            if _is_by_columns(left):
                with k.loop(steps) as step, k.plain_loop(whole) as panel, k.vector_loop(width) as lane:
                    pack(start, panel, step, lane)
            else:
                with k.loop(whole) as panel, k.plain_loop(width) as lane, k.plain_loop(steps) as step:
                    pack(start, panel, step, lane)
            with k.when(vectors > whole), k.plain_loop(steps) as step:
                with k.vector_loop(width) as lane:
                    panels[(whole * DEEPEST + step) * width + lane] = zero
                with k.plain_loop(count - whole * width) as lane:
                    pack(start, whole, step, lane)
            with strips(k, edge, end, LINES) as (first, used):
                sources = [k.settle((first + line).minimum(end - 1)) for line in range(LINES)]
                if not _is_by_columns(right):  # read in place, successive steps could map to the same cache sets
                    with k.plain_loop(steps) as step:
                        for line, source in enumerate(sources):
                            lines[step * LINES + line] = right[*batch, start + step, source]
                skipped = k.settle((first - top).maximum(0) // width * is_lower)
                with k.loop(vectors - skipped) as later:
                    panel = k.settle(skipped + later)
                    with k.vector_loop(width) as lane:
                        for line in range(LINES):
                            totals[line * width + lane] = zero
                    with k.plain_loop(steps) as step:
                        factors = [
                            right[*batch, start + step, source] if _is_by_columns(right) else lines[step * LINES + line]
                            for line, source in enumerate(sources)
                        ]
                        with k.vector_loop(width) as lane:
                            value = panels[(panel * DEEPEST + step) * width + lane]
                            for line, factor in enumerate(factors):
                                at = line * width + lane
                                totals[at] = value * conjugate(factor, conjugates[1]) + totals[at]
                    with k.vector_loop(width) as lane:
                        for line in range(LINES):
                            sums[line * tallest + panel * width + lane] = totals[line * width + lane]
                adds, below = k.settle(subtracts + start > 0), k.settle(skipped * width)
                with k.plain_loop(used) as column:
                    with k.when(adds), k.short_loop(count - below) as row:
                        index = *batch, top + below + row, first + column
                        out[index] = out[index] + sums[column * tallest + below + row]
                    with k.when(adds.logical_not()), k.short_loop(count) as row:
                        out[*batch, top + row, first + column] = sums[column * tallest + row]


@for_any_size
def substitute_strips(k: CpuKernel, sides: Array, matrix: Array, upper: UOp, unit: UOp, *, conjugates: bool) -> None:
    """Overwrites `sides` with the solution of a small triangular system, a few vectors of columns at a time."""
    (*batch_shape, size, columns), width = sides.shape, _STRIP_BYTES // _itemsize(sides)
    with k.tiles([*batch_shape, columns], width) as (batch, start, count):
        strip, totals = _Scratch(k, sides, LARGEST_TRIANGLE * width), _Scratch(k, sides, width)

        def transfer(move: Any) -> None:
            if _is_by_columns(sides):
                with k.plain_loop(count) as lane, k.plain_loop(size) as row:
                    move(row * width + lane, (*batch, row, start + lane))
            else:
                with k.plain_loop(size) as row, k.short_loop(count) as lane:
                    move(row * width + lane, (*batch, row, start + lane))

        def in_order(step: UOp) -> UOp:
            return k.settle((upper > 0).where(-step + size - 1, step))

        with k.when(k.settle(count < width)), k.plain_loop(size) as row, k.vector_loop(width) as lane:
            strip[row * width + lane] = constant(sides, 0)
        transfer(lambda place, index: strip.__setitem__(place, sides[index]))
        with k.plain_loop(size) as step:
            row = in_order(step)
            with k.vector_loop(width) as lane:
                totals[lane] = strip[row * width + lane]
            with k.plain_loop(step) as earlier:
                known = in_order(earlier)
                weight = settled(k, -conjugate(matrix[*batch, row, known], conjugates))
                with k.vector_loop(width) as lane:
                    totals[lane] = strip[known * width + lane] * weight + totals[lane]
            diagonal = conjugate(matrix[*batch, row, row], conjugates)
            with k.when(unit > 0), k.vector_loop(width) as lane:
                strip[row * width + lane] = totals[lane]
            with k.when(unit < 1), k.vector_loop(width) as lane:
                strip[row * width + lane] = totals[lane] / diagonal
        transfer(lambda place, index: sides.__setitem__(index, strip[place]))


def add_multiple(k: CpuKernel, out: Array, at: Sequence[Index], of: Any, weight: Value, first: Any, end: Any) -> None:
    """Adds `of(row) * weight` to some rows of a column. `at` has the batch's indices, and then the column's."""
    weight = settled(k, weight)
    with k.short_loop(k.settle(end - first, k.index_dtype)) as step:
        index = *at[:-1], first + step, at[-1]
        out[index] = of(first + step) * weight + out[index]


@for_any_size
def substitute_columns(k: CpuKernel, sides: Array, matrix: Array, upper: UOp, unit: UOp) -> None:
    """The same for a system of any size, a column at a time. The matrix is read in the order that it is stored."""
    *batch_shape, size, columns = sides.shape
    with k.parallel([*batch_shape, columns]) as (*batch, column), k.plain_loop(size) as step:
        row = k.settle((upper > 0).where(-step + size - 1, step))
        index, by_columns = (*batch, row, column), _is_by_columns(matrix)
        is_above = (upper > 0) if by_columns else (upper < 1)
        first, end = k.settle(is_above.where(0, row + 1)), k.settle(is_above.where(row, size))
        if not by_columns:
            known = dot(
                k, sides, end - first, lambda at: matrix[*batch, row, first + at] * sides[*batch, first + at, column]
            )
            sides[index] = sides[index] - known
        with k.when(unit < 1):
            sides[index] = sides[index] / matrix[*batch, row, row]
        if by_columns:
            add_multiple(k, sides, (*batch, column), lambda at: matrix[*batch, at, row], -sides[index], first, end)
