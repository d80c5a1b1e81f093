"""The circular functions and their inverses."""

import math
from fractions import Fraction

from tinygrad import UOp, dtypes

from torchless.mappings.language.declare import everywhere, gradient, pointwise
from torchless.mappings.math.fits import fit, scaled_pi, series
from torchless.mappings.math.floats import (
    bits,
    by_precision,
    flip_sign,
    is_finite,
    magnitude,
    nearest_whole,
    polynomial,
    precision,
    sign_bit,
)

# Each is a series in x**2, for what is left after the leading terms.
_SIN_TAIL = series(lambda n: (-((-1) ** n), math.factorial(2 * n + 3)))
_COS_TAIL = series(lambda n: ((-1) ** n, math.factorial(2 * n + 4)))
_ATAN_TAIL = series(lambda n: (-((-1) ** n), 2 * n + 3))
_WORD = 32


def _windows_of_two_over_pi(start: UOp, last_start: int, count: int) -> list[UOp]:
    """`count` words of the bits of 2 / pi, from `start` bits after the place worth 2**63."""
    length = (last_start // _WORD + count + 1) * _WORD
    digits = (1 << (2 * length + 1)) // scaled_pi(length + 64)
    words = [start.const_like(digits >> shift & 0xFFFFFFFF) for shift in reversed(range(0, length, _WORD))]
    for bit in reversed(range((last_start // _WORD).bit_length())):  # a barrel shifter, as there are no tables
        taken, step = (start & (_WORD << bit)).ne(0), 1 << bit
        words = [
            taken.where(words[at + step], word) if at + step < len(words) else word
            for at, word in enumerate(words[: count + step])
        ]
    shift = start & (_WORD - 1)
    return [(words[at] << shift) | (words[at + 1] >> 1 >> (shift ^ (_WORD - 1))) for at in range(count)]


def _quarter_turns(x: UOp) -> tuple[UOp, UOp]:
    """n modulo 4 and `x - n * pi / 2`, for any finite x >= 0.

    This is Payne and Hanek's reduction: only a window of the bits of 2 / pi matters to the product's fraction.
    """
    _, mantissa, bias = precision(x)
    count, whole = by_precision(x, 3, 6), bits(x)
    start = ((whole >> mantissa).cast(dtypes.int32) - (bias + mantissa - 62)).maximum(0).cast(dtypes.uint32)
    window = _windows_of_two_over_pi(start, bias + 1 - mantissa + 62, count)[::-1]
    digits = (whole & ((1 << mantissa) - 1)) | (1 << mantissa)
    product: list[UOp] = [start.const_like(0)] * count  # lowest word first; the top two bits count quarter turns
    for row in range(mantissa // _WORD + 1):
        digit, carry = (digits >> (_WORD * row)).cast(dtypes.uint32).cast(dtypes.uint64), UOp.const(0, dtypes.uint64)
        for at in range(row, count):
            total = digit * window[at - row].cast(dtypes.uint64) + product[at].cast(dtypes.uint64) + carry
            product[at], carry = total.cast(dtypes.uint32), total >> _WORD
    turns = (product[-1] + (1 << 29)) >> 30
    words = [product[-1] << 2 | product[-2] >> 30]
    words += [product[-at] << 2 | product[-at - 1] >> 30 for at in range(2, by_precision(x, 3, 5))]
    beyond = words[0].bitcast(dtypes.int32) >> 31  # all ones past the half way, where the rest is negative
    size = x.const_like(0)
    for word in reversed(words):
        size = (size + (word ^ beyond.bitcast(dtypes.uint32)).cast(x.dtype)) * 2.0**-_WORD
    rest = (beyond < 0).where(-size, size) * (math.pi / 2)
    small = x < math.pi / 4
    return small.where(0, turns.cast(dtypes.int32)), small.where(x, is_finite(x).where(rest, math.nan))


def _small_sin(x: UOp) -> UOp:
    square = x * x
    return x * square * polynomial(square, fit(_SIN_TAIL, 0.0, 0.62, by_precision(x, 3, 6))) + x


def _small_cos(x: UOp) -> UOp:
    square = x * x
    return polynomial(square, [1.0, -0.5, *fit(_COS_TAIL, 0.0, 0.62, by_precision(x, 3, 6))])


def _turned_sin(turns: UOp, rest: UOp) -> UOp:
    value = (turns & 1).ne(0).where(_small_cos(rest), _small_sin(rest))
    return (turns & 2).ne(0).where(-value, value)


@pointwise(*everywhere("sin"), promote="float")
@gradient(lambda grad, result, input: grad * cos(input))
def sin(input: UOp) -> UOp:
    return flip_sign(_turned_sin(*_quarter_turns(magnitude(input))), input)


@pointwise(*everywhere("cos"), promote="float")
@gradient(lambda grad, result, input: grad * -sin(input))
def cos(input: UOp) -> UOp:
    turns, rest = _quarter_turns(magnitude(input))
    return _turned_sin(turns + 1, rest)


@pointwise(*everywhere("tan"), promote="float", gpu_cast="float32")
@gradient(lambda grad, result, input: grad * (1 + result * result))
def tan(input: UOp) -> UOp:
    turns, rest = _quarter_turns(magnitude(input))
    odd, sine, cosine = (turns & 1).ne(0), _small_sin(rest), _small_cos(rest)
    return flip_sign(odd.where(-cosine, sine) / odd.where(sine, cosine), input)


def _sin_of_half_turns(x: UOp, extra_turns: int) -> UOp:
    within = x - (x * 0.5).trunc() * 2
    whole, turns = nearest_whole(within * 2)
    return _turned_sin(turns + extra_turns, (within - whole * 0.5) * math.pi)


@gradient(lambda grad, result, x: grad * math.pi * cos_pi(x))
def sin_pi(x: UOp) -> UOp:
    """`sin(pi * x)`, exactly zero at whole numbers."""
    return _sin_of_half_turns(x, 0)


@gradient(lambda grad, result, x: grad * -math.pi * sin_pi(x))
def cos_pi(x: UOp) -> UOp:
    return _sin_of_half_turns(x, 1)


def _sinc_gradient(grad: UOp, result: UOp, input: UOp) -> UOp:
    return input.eq(0).where(0, grad * (cos_pi(input) - sinc(input)) / input.eq(0).where(1, input))


@pointwise(*everywhere("sinc"), "torch.special.sinc", promote="float")
@gradient(_sinc_gradient)
def sinc(input: UOp) -> UOp:
    return input.eq(0).where(1, sin_pi(input) / (input * math.pi))


def _angle(rise: UOp, run: UOp, backwards: UOp | None = None) -> UOp:
    """The angle of a vector with sides that are not negative, or of its mirror image where `backwards`."""
    steep = rise > run
    ratio = steep.where(run, rise) / steep.where(rise, run)
    ratio = (rise.eq(run)).where(rise.ne(0).cast(rise.dtype), ratio)  # both zero, or both infinite
    far = ratio > 0.5
    x = far.where((ratio - 1) / (ratio + 1), ratio)
    square = x * x
    small = x * square * polynomial(square, fit(_ATAN_TAIL, 0.0, 0.25, by_precision(x, 6, 13))) + x
    eighths = far.cast(x.dtype)
    eighths, small = steep.where(2 - eighths, eighths), steep.where(-small, small)
    if backwards is not None:
        eighths, small = backwards.where(4 - eighths, eighths), backwards.where(-small, small)
    high = 3217 / 4096  # pi / 4, short enough for exact products
    return eighths * high + (eighths * float(Fraction(scaled_pi(128), 4 << 128) - Fraction(high)) + small)


@pointwise(*everywhere("atan", "arctan"), promote="float")
@gradient(lambda grad, result, input: grad / (input * input + 1))
def atan(input: UOp) -> UOp:
    return flip_sign(_angle(magnitude(input), input.const_like(1)), input)


def _atan2_gradient(grad: UOp, result: UOp, input: UOp, other: UOp) -> tuple[UOp, UOp]:
    square = input * input + other * other
    share = square.eq(0).where(0, grad / square.eq(0).where(1, square))
    return share * other, share * -input


@pointwise(
    "atan2", "atan2_", "arctan2", "arctan2_", promote="float", rounds_numbers=True, numbers="none", gpu_cast="widest"
)
@gradient(_atan2_gradient)
def atan2(input: UOp, other: UOp) -> UOp:
    return flip_sign(_angle(magnitude(input), magnitude(other), sign_bit(other)), input)


def _other_side(x: UOp) -> UOp:
    return ((1 - x) * (1 + x)).sqrt()


@pointwise(*everywhere("asin", "arcsin"), promote="float", gpu_cast="float32")
@gradient(lambda grad, result, input: grad / _other_side(input))
def asin(input: UOp) -> UOp:
    return flip_sign(_angle(magnitude(input), _other_side(input)), input)


@pointwise(*everywhere("acos", "arccos"), promote="float", gpu_cast="float32")
@gradient(lambda grad, result, input: -grad / _other_side(input))
def acos(input: UOp) -> UOp:
    return _angle(_other_side(input), magnitude(input), sign_bit(input))
