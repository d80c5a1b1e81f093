"""Reductions that pass twice over the last dimension, while it is in the cache. `source` alone has that dimension."""

import math

from tinygrad import UOp, dtypes

from torchless.mappings.elementwise.elementary import exp, log
from torchless.mappings.kernels.common.reduce_loops import attains, reversed_order
from torchless.mappings.language.declare import pointwise
from torchless.mappings.language.fusable import interleaving
from torchless.mappings.language.kernel import Array, Kernel

LONGEST = 1 << 18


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
        top = k.fold("max", dtype, width, lambda at: source[*row, at])
        top = k.settle((top.abs() < math.inf).where(top, 0))
        out[row] = log(k.fold("sum", dtype, width, lambda at: exp(source[*row, at] - top))) + top


@pointwise(kinds="f")
def logsumexp_backward(gradient: UOp, input: UOp, result: UOp) -> UOp:
    return gradient * exp(input - result)
