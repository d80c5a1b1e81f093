"""Bessel and Airy functions: power series near zero, and beyond it polynomials in 1 / x, fitted to integrals."""

import functools
import math
from collections.abc import Callable
from decimal import Decimal

from tinygrad import UOp

from torchless.mappings.elementwise.elementary import exp, log
from torchless.mappings.elementwise.trigonometry import cos, sin
from torchless.mappings.language.declare import everywhere, gradient, pointwise
from torchless.mappings.math.fits import Reference, fit
from torchless.mappings.math.floats import by_precision, flip_sign, is_infinite, magnitude, polynomial

_EULER = 0.5772156649015329
_FAR, _FAR_GROWING = 2, 8  # where the power series end


def _series(x: UOp, order: float, sign: int, weight: Callable[[int], float] = lambda k: 1, far: int = _FAR) -> UOp:
    """The sum of `weight(k) * (sign * x**2 / 4)**k / (k! * gamma(k + order + 1))`."""
    terms = by_precision(x, 8, 13) if far == _FAR else by_precision(x, 15, 23)
    coefficients = [weight(k) / (math.factorial(k) * math.gamma(k + order + 1)) for k in range(terms)]
    return polynomial(x * x * (sign / 4), coefficients)


def _first_kind(x: UOp, order: int, sign: int, far: int = _FAR) -> UOp:
    """J for a sign of -1, and I for 1."""
    return _series(x, order, sign, far=far) * (x * 0.5 if order else 1)


def _second_kind(x: UOp, order: int, sign: int) -> UOp:
    """`pi / 2 * Y` for a sign of -1, and `(-1)**(order + 1) * K` for 1."""

    def digammas(k: int) -> float:
        return math.fsum(1 / term for last in (k, k + order) for term in range(1, last + 1)) / 2 - _EULER

    regular = log(x * 0.5) * _first_kind(x, order, sign) - _series(x, order, sign, digammas) * (x * 0.5 if order else 1)
    return x.eq(0).where(sign * math.inf, regular + sign / x) if order else regular


@functools.cache
def _hankel(order: float, direction: complex, part: str) -> Reference:
    """A part of the slowly varying factor of K (direction 1) or of J + iY (direction i), for x = 2 * far / (t + 1)."""

    def integral(t: Decimal) -> Decimal:
        places = [math.exp(step / 8) for step in range(-640, 36)]  # the trapezoid rule, in the logarithm
        weights = [math.exp(-u) * u ** (order + 0.5) for u in places]
        factors = (complex(1 + direction * u * (float(t) + 1) / (4 * _FAR)) ** (order - 0.5) for u in places)
        total = math.fsum(weight * getattr(factor, part) for weight, factor in zip(weights, factors, strict=True))
        return Decimal(total) / Decimal(math.fsum(weights))

    return integral


def _far_factor(x: UOp, order: float, direction: complex, part: str = "real") -> UOp:
    return polynomial(2 * _FAR / x - 1, fit(_hankel(order, direction, part), -1.0, 1.0, by_precision(x, 12, 30)))


def _wave(x: UOp, order: float) -> tuple[UOp, UOp]:
    """The parts of the factor times `exp(i * (x - pi / 4)) * sqrt(2)`."""
    p, q = _far_factor(x, order, 1j), _far_factor(x, order, 1j, "imag")
    along, across = cos(x) + sin(x), sin(x) - cos(x)
    return p * along - q * across, p * across + q * along


@functools.cache
def _levelled_growth(order: int) -> Reference:
    def integral(t: Decimal) -> Decimal:
        x, steps = 2 * _FAR_GROWING / (float(t) + 1), 1024
        angles = ((step + 0.5) * math.pi / steps for step in range(steps))
        total = math.fsum(math.exp(-2 * x * math.sin(angle / 2) ** 2) * math.cos(order * angle) for angle in angles)
        return Decimal(total / steps * math.sqrt(x))

    return integral


def _growing(input: UOp, order: int, scaled: bool) -> UOp:
    x = magnitude(input)
    near = _first_kind(x, order, 1, _FAR_GROWING)
    coefficients = fit(_levelled_growth(order), -1.0, 1.0, by_precision(x, 8, 26))
    far = polynomial(2 * _FAR_GROWING / x - 1, coefficients) / x.sqrt()
    value = (x > _FAR_GROWING).where(*((far, near * exp(-x)) if scaled else (far * exp(x), near)))
    return flip_sign(value, input) if order else value


def _decaying(x: UOp, order: int, scaled: bool) -> UOp:
    near, far = _second_kind(x, order, 1) * (1 if order else -1), _far_factor(x, order, 1) * (math.pi / 2 / x).sqrt()
    return (x > _FAR).where(*((far, near * exp(x)) if scaled else (far * exp(-x), near)))


def _oscillating(input: UOp, order: int, second: bool) -> UOp:
    x = input if second else magnitude(input)
    real, imag = _wave(x, order)
    far = ((real, imag), (imag, -real))[order][second] / (x * math.pi).sqrt()
    near = _second_kind(x, order, -1) * (2 / math.pi) if second else _first_kind(x, order, -1)
    value = (x > _FAR).where(far, near)
    return flip_sign(value, input) if order and not second else value


def _over(x: UOp, value: UOp) -> UOp:
    """`value / x` for I1, which starts as x / 2."""
    return x.eq(0).where(0.5, value / x.eq(0).where(1, x))


@pointwise(*everywhere("i0"), "torch.special.i0", "torch.special.modified_bessel_i0", promote="float")
@gradient(lambda grad, result, input: grad * i1(input))
def i0(input: UOp) -> UOp:
    return _growing(input, 0, scaled=False)


@pointwise("torch.special.i1", "torch.special.modified_bessel_i1", promote="float")
@gradient(lambda grad, result, input: grad * (i0(input) - _over(input, result)))
def i1(input: UOp) -> UOp:
    return _growing(input, 1, scaled=False)


@pointwise("torch.special.i0e", promote="float")
@gradient(lambda grad, result, input: grad * (i1e(input) - input.sign() * result))
def i0e(input: UOp) -> UOp:
    return _growing(input, 0, scaled=True)


@pointwise("torch.special.i1e", promote="float")
@gradient(lambda grad, result, input: grad * (i0e(input) - input.sign() * result - _over(input, result)))
def i1e(input: UOp) -> UOp:
    return _growing(input, 1, scaled=True)


@pointwise("torch.special.airy_ai", promote="float", differentiable=False)
def airy_ai(input: UOp) -> UOp:
    x = magnitude(input)
    phase = x * x.sqrt() * (2 / 3)
    even, odd = (
        (input < 0).where(_series(phase, order, -1), _series(phase, order, 1)) * 3 ** (-1 - order)
        for order in (-1 / 3, 1 / 3)
    )
    far = (input < 0).where(_wave(phase, 1 / 3)[0] * math.sqrt(0.5), _far_factor(phase, 1 / 3, 1) * exp(-phase) * 0.5)
    return is_infinite(x).where(math.nan, (phase > _FAR).where(far / (x.sqrt() * math.pi).sqrt(), even - input * odd))


@pointwise("torch.special.spherical_bessel_j0", promote="float", differentiable=False)
def spherical_bessel_j0(input: UOp) -> UOp:
    return input.eq(0).where(1, is_infinite(input).where(0, sin(input) / input))


def _declare(name: str, family: Callable[[UOp, int, bool], UOp], order: int, variant: bool) -> None:
    def mapping(input: UOp) -> UOp:
        return family(input, order, variant)

    mapping.__name__ = name
    pointwise(f"torch.special.{name}", promote="float", differentiable=False)(mapping)


for _order in (0, 1):
    _declare(f"bessel_j{_order}", _oscillating, _order, False)
    _declare(f"bessel_y{_order}", _oscillating, _order, True)
    _declare(f"modified_bessel_k{_order}", _decaying, _order, False)
    _declare(f"scaled_modified_bessel_k{_order}", _decaying, _order, True)
