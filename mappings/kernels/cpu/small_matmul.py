"""Matmuls by matrices of a few rows and columns, as geometry's transforms are."""

import functools

from tinygrad import UOp

from torchless.mappings.language.fusable import interleaving
from torchless.mappings.language.kernel import Array, Kernel

LARGEST = 4


@interleaving
def unrolled_rows(k: Kernel, out: Array, left: Array, right: Array, *, steps: int, columns: int) -> None:
    """The shape of `right` is compiled in, so a row of the result takes no loop."""
    with k.elements(out.shape[:-1]) as (*batch, row):
        factors = [left[*batch, row, step] for step in range(steps)]
        products = [[factors[step] * right[*batch, step, column] for step in range(steps)] for column in range(columns)]
        for column, terms in enumerate(products):
            out[*batch, row, column] = functools.reduce(UOp.add, terms)
