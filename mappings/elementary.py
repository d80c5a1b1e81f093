"""Exponentials, logarithms and trigonometry."""

import math

from tinygrad import UOp, dtypes

from torchless.mappings.declare import gradient, pointwise


def polynomial(x: UOp, coefficients: list[float]) -> UOp:
    """Coefficients run from the constant term up."""
    total = x.const_like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


@pointwise("exp", "exp_", promote="float")
@gradient(lambda grad, result, input: grad * result)
def exp(input: UOp) -> UOp:
    single = input.dtype == dtypes.float32
    integer, mantissa, bias, limit = (dtypes.int32, 23, 127, 105.0) if single else (dtypes.int64, 52, 1023, 750.0)
    x = (input < -limit).where(-limit, (input > limit).where(limit, input))
    # Adding 1.5 * 2**mantissa rounds to a whole number and leaves it in the low bits.
    shifted = x * (1 / math.log(2)) + 1.5 * 2**mantissa
    whole = shifted - 1.5 * 2**mantissa
    high, low = (0.693359375, -2.12194440e-4) if single else (0.6931471803691238, 1.9082149292705877e-10)
    rest = whole * -low + (whole * -high + x)
    power = shifted.bitcast(integer) - (((bias + mantissa) << mantissa) + (1 << (mantissa - 1)))
    half = power >> 1  # two factors reach subnormals and infinity
    first, second = (((part + bias) << mantissa).bitcast(input.dtype) for part in (half, power - half))
    return polynomial(rest, [1 / math.factorial(n) for n in range(8 if single else 14)]) * first * second


@pointwise("log", "log_", promote="float")
def log(input: UOp) -> UOp:
    return input.log()


@pointwise("sin", "sin_", promote="float")
def sin(input: UOp) -> UOp:
    return input.sin()


@pointwise("cos", "cos_", promote="float")
def cos(input: UOp) -> UOp:
    return 1 - 2 * (input * 0.5).sin().square()


@pointwise("sqrt", "sqrt_", promote="float")
@gradient(lambda grad, result, input: grad / (2 * result))
def sqrt(input: UOp) -> UOp:
    return input.sqrt()


@pointwise("rsqrt", "rsqrt_", promote="float")
@gradient(lambda grad, result, input: -0.5 * grad * result * result * result)
def rsqrt(input: UOp) -> UOp:
    return 1 / input.sqrt()
