"""Solves triangular systems by substitution."""

from tinygrad import UOp

from torchless.mappings.language.kernel import Array, Kernel


def substitute(k: Kernel, out: Array, matrix: Array, right_sides: Array, *, upper: bool, unit: bool) -> None:
    """`matrix @ out = right_sides`. Only one triangle is read, and with `unit` not its diagonal."""
    *batch, size, columns = out.shape

    def in_order(step: UOp) -> UOp:
        return k.settle(size - 1 - step) if upper else step

    with k.tiles([*batch, columns], 128) as (at, start, count), k.loop(size) as step:
        row = in_order(step)
        with k.loop(count) as column:
            out[*at, row, start + column] = right_sides[*at, row, start + column]
        with k.loop(step) as earlier:
            known = in_order(earlier)
            weight = matrix[*at, row, known]
            with k.loop(count) as column:
                out[*at, row, start + column] = out[*at, row, start + column] - weight * out[*at, known, start + column]
        if not unit:
            diagonal = matrix[*at, row, row]
            with k.loop(count) as column:
                out[*at, row, start + column] = out[*at, row, start + column] / diagonal
