"""Complex numbers' own ops, and the complex forms of real ones. Branch cuts follow the sign of zero, as in C."""

import math
from collections.abc import Callable
from typing import Any

from tinygrad import UOp

from torchless.mappings.elementwise import activations, elementary, powers, trigonometry
from torchless.mappings.elementwise.arithmetic import hypot
from torchless.mappings.elementwise.comparison import truth
from torchless.mappings.elementwise.elementary import LN2
from torchless.mappings.language.declare import complex_form, gradient, pointwise
from torchless.mappings.language.pairs import Complex, Value, parts, select
from torchless.mappings.math.floats import flip_sign, is_infinite, limited, magnitude

Unary = Callable[[Complex], Complex]


@pointwise(result="complex", kinds="f")
def complex(real: UOp, imag: UOp) -> Complex:
    return Complex(real, imag)


@pointwise(result="complex", kinds="f")
def polar(abs: UOp, angle: UOp) -> Complex:
    return Complex(trigonometry.cos(angle), trigonometry.sin(angle)) * abs


@pointwise(kinds="c", aten="_conj_physical")
def conjugate(input: Complex) -> Complex:
    return input.conj()


@pointwise("angle", promote="float", result="real", kinds="fc")
def angle(input: Value) -> UOp:
    if isinstance(input, Complex):
        return trigonometry.atan2(input.imag, input.real)
    return input.isnan().where(input.detach(), (input < 0).cast(input.dtype) * math.pi)


def _analytic(mapping: Callable[..., Any], derivative: Unary) -> Callable[[Unary], Unary]:
    """The complex form of `mapping`, whose gradient follows from its derivative."""

    def decorate(function: Unary) -> Unary:
        @gradient(lambda grad, result, x, y: parts(derivative(Complex(x, y)).conj() * grad))
        def real(x: UOp, y: UOp) -> UOp:
            return function(Complex(x, y)).real

        @gradient(lambda grad, result, x, y: parts(_times_i(derivative(Complex(x, y)).conj()) * grad))
        def imag(x: UOp, y: UOp) -> UOp:
            return function(Complex(x, y)).imag

        return complex_form(mapping)(lambda z: Complex(real(z.real, z.imag), imag(z.real, z.imag)))

    return decorate


def _times_i(z: Complex) -> Complex:
    return Complex(-z.imag, z.real)


def _rotated(function: Unary, z: Complex) -> Complex:
    """`function(i * z) / i`, which turns a hyperbolic function into its circular one and back."""
    return -_times_i(function(_times_i(z)))


def _keeping_zero(factor: UOp, other: UOp) -> UOp:
    """A product in which an overflow of `other` does not turn an exact zero into NaN."""
    return factor * factor.eq(0).where(flip_sign(other.const_like(1), other), other)


@_analytic(elementary.exp, lambda z: exp(z))
def exp(z: Complex) -> Complex:
    size = elementary.exp(z.real)
    return Complex(_keeping_zero(size, trigonometry.cos(z.imag)), _keeping_zero(trigonometry.sin(z.imag), size))


@_analytic(elementary.expm1, exp)
def expm1(z: Complex) -> Complex:
    half_sine = trigonometry.sin(z.imag * 0.5)
    return Complex(elementary.expm1(z.real) * trigonometry.cos(z.imag) - 2 * half_sine * half_sine, exp(z).imag)


def _log_modulus(z: Complex, square_less_one: UOp) -> UOp:
    near_one = magnitude(square_less_one) < 0.5
    return near_one.where(elementary.log1p(square_less_one) * 0.5, elementary.log(hypot(z.real, z.imag)))


@_analytic(elementary.log, lambda z: 1 / z)
def log(z: Complex) -> Complex:
    x, y = magnitude(z.real), magnitude(z.imag)
    larger, smaller = x.maximum(y), x.minimum(y)
    return Complex(_log_modulus(z, (larger - 1) * (larger + 1) + smaller * smaller), angle(z))


@_analytic(elementary.log1p, lambda z: 1 / (z + 1))
def log1p(z: Complex) -> Complex:
    return Complex(_log_modulus(z + 1, z.real * (z.real + 2) + z.imag * z.imag), angle(z + 1))


@_analytic(powers.sqrt, lambda z: 0.5 / sqrt(z))
def sqrt(z: Complex) -> Complex:
    larger = (magnitude(z.real) * 0.5 + hypot(z.real * 0.5, z.imag * 0.5)).sqrt()
    smaller = larger.eq(0).where(0, magnitude(z.imag) / (larger * 2))
    root = select(z.real < 0, Complex(smaller, flip_sign(larger, z.imag)), Complex(larger, flip_sign(smaller, z.imag)))
    return select(is_infinite(z.imag), Complex(magnitude(z.imag), z.imag), root)


@_analytic(elementary.sinh, lambda z: cosh(z))
def sinh(z: Complex) -> Complex:
    real = _keeping_zero(elementary.sinh(z.real), trigonometry.cos(z.imag))
    return Complex(real, _keeping_zero(trigonometry.sin(z.imag), elementary.cosh(z.real)))


@_analytic(elementary.cosh, sinh)
def cosh(z: Complex) -> Complex:
    imag = _keeping_zero(trigonometry.sin(z.imag), elementary.sinh(z.real))
    return Complex(elementary.cosh(z.real) * trigonometry.cos(z.imag), imag)


@_analytic(elementary.tanh, lambda z: 1 - tanh(z) * tanh(z))
def tanh(z: Complex) -> Complex:
    growth, slope = elementary.sinh(limited(z.real, -22.0, 22.0)), trigonometry.tan(z.imag)
    weight = slope * slope + 1
    below = weight * growth * growth + 1
    saturated = magnitude(z.real) > 22
    imag = saturated.where(4 * slope / weight * elementary.exp(magnitude(z.real) * -2), slope / below)
    return Complex(elementary.tanh(z.real) * ((weight * growth * growth + weight) / below), imag)


# The inverse functions take W. Kahan's forms, from "Branch Cuts for Complex Elementary Functions".


@_analytic(trigonometry.asin, lambda z: 1 / sqrt(1 - z * z))
def asin(z: Complex) -> Complex:
    below, above = sqrt(1 - z), sqrt(z + 1)
    return Complex(trigonometry.atan2(z.real, (below * above).real), elementary.asinh((below.conj() * above).imag))


@_analytic(trigonometry.acos, lambda z: -1 / sqrt(1 - z * z))
def acos(z: Complex) -> Complex:
    below, above = sqrt(1 - z), sqrt(z + 1)
    return Complex(trigonometry.atan2(below.real, above.real) * 2, elementary.asinh((above.conj() * below).imag))


@_analytic(elementary.acosh, lambda z: 1 / (sqrt(z - 1) * sqrt(z + 1)))
def acosh(z: Complex) -> Complex:
    below, above = sqrt(z - 1), sqrt(z + 1)
    return Complex(elementary.asinh((below.conj() * above).real), trigonometry.atan2(below.imag, above.real) * 2)


@_analytic(elementary.atanh, lambda z: 1 / (1 - z * z))
def atanh(z: Complex) -> Complex:
    x, y = magnitude(z.real), z.imag
    distance = hypot(1 - x, y)
    real = flip_sign(elementary.log1p(x / distance * 4 / distance) * 0.25, z.real)
    return Complex(real, trigonometry.atan2(y * 2, (1 - x) * (1 + x) - y * y) * 0.5)


@complex_form(powers.power)
def power(base: Complex, exponent: Complex) -> Complex:
    one, at_zero = Complex.of(base.real.const_like(1)), ~truth(base)
    # At zero, only the real part of the exponent counts, and the logarithm must stay out of the gradient.
    limit = (exponent.real > 0).where(0, base.real.const_like(math.inf))
    at_limit = select(truth(exponent), Complex(limit, limit * 0), one)
    return select(at_zero, at_limit, exp(log(select(at_zero, one, base)) * exponent))


@complex_form(trigonometry.sinc)
def sinc(z: Complex) -> Complex:
    one = Complex.of(z.real.const_like(1))
    turned = select(truth(z), z * math.pi, one)
    return select(truth(z), _rotated(sinh, turned) / turned, one)


@complex_form(elementary.logaddexp)
def logaddexp(input: Complex, other: Complex) -> Complex:
    swap = input.real < other.real
    larger, smaller = select(swap, other, input), select(swap, input, other)
    return select(smaller.real.eq(-math.inf), larger, larger + log1p(exp(smaller - larger)))


_FROM_OTHERS: dict[Callable[..., Any], Unary] = {
    elementary.exp2: lambda z: exp(z * LN2),
    elementary.log2: lambda z: log(z) / LN2,
    elementary.log10: lambda z: log(z) / math.log(10),
    elementary.asinh: lambda z: _rotated(asin, z),
    powers.rsqrt: lambda z: 1 / sqrt(z),
    trigonometry.sin: lambda z: _rotated(sinh, z),
    trigonometry.cos: lambda z: cosh(_times_i(z)),
    trigonometry.tan: lambda z: _rotated(tanh, z),
    trigonometry.atan: lambda z: _rotated(atanh, z),
    activations.sigmoid: lambda z: 1 / (exp(-z) + 1),
    activations.silu: lambda z: z / (exp(-z) + 1),
}
for _mapping, _form in _FROM_OTHERS.items():
    complex_form(_mapping)(_form)
