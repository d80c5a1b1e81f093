"""Ops on the exponents and neighbours of floats."""

import math

from tinygrad import UOp, dtypes

from torchless.mappings.language.declare import gradient, pointwise
from torchless.mappings.math.floats import bits, decompose, flip_sign, is_finite, limited, magnitude, precision, scaled


def _has_exponent(x: UOp) -> UOp:
    return x.ne(0) & is_finite(x)


@pointwise(promote="float", parameters=("other",))
@gradient(lambda grad, result, input, other: (ldexp(grad, other), None))
def ldexp(input: UOp, other: UOp) -> UOp:
    """For a whole `other`."""
    fraction, exponent = decompose(magnitude(input))
    reach = 2 * precision(input).bias - 2
    total = limited(exponent + limited(other, -9999, 9999).cast(exponent.dtype), -reach, reach)
    return _has_exponent(input).where(flip_sign(scaled(fraction, total), input), input)


@pointwise(result="int32", kinds="f")
def frexp_exponent(input: UOp) -> UOp:
    return _has_exponent(input).where(decompose(magnitude(input), 0.5)[1], 0).cast(dtypes.int32)


@pointwise(kinds="f")
def frexp_mantissa(input: UOp) -> UOp:
    return ldexp(input, -frexp_exponent(input).cast(input.dtype))


@pointwise(kinds="f")
def nextafter(input: UOp, other: UOp, *, unused_bits: int = 0, rebias: int = 0) -> UOp:
    """A narrower format has `unused_bits` less than float32, and an exponent's bias that is `rebias` less."""

    @gradient(lambda grad, result, start, goal: (start.ne(goal).where(grad, 0), None))
    def neighbour(start: UOp, goal: UOp) -> UOp:
        size = magnitude(start).minimum(2.0 ** (128 - rebias)) * 2.0**-rebias if rebias else magnitude(start)
        outward = start.eq(0) | (start < goal).eq(start > 0)
        moved = outward.where(bits(size) + (1 << unused_bits), bits(size) - (1 << unused_bits)).bitcast(start.dtype)
        value = flip_sign(moved * 2.0**rebias, start.eq(0).where(goal, start))
        return (start.isnan() | goal.isnan()).where(math.nan, start.eq(goal).where(goal, value))

    return neighbour(input, other)
