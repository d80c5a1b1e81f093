"""Elementwise functions that repeat a step as often as their operands require."""

import math
from collections.abc import Callable

from tinygrad import UOp

from torchless.mappings.elementwise.arithmetic import absolute
from torchless.mappings.elementwise.rounding import fmod, trunc_divide
from torchless.mappings.language.iteration import iterate
from torchless.mappings.language.kernel import Array, Kernel

Coefficients = Callable[[UOp, UOp], tuple[UOp, UOp | float, UOp | float]]

_CHEBYSHEV: Coefficients = lambda x, n: (2 * x, 1.0, 1.0)  # noqa: E731
POLYNOMIALS: dict[str, tuple[Callable[[UOp], UOp], Coefficients]] = {
    "chebyshev_polynomial_t": (lambda x: x, _CHEBYSHEV),
    "chebyshev_polynomial_u": (lambda x: 2 * x, _CHEBYSHEV),
    "chebyshev_polynomial_v": (lambda x: 2 * x - 1, _CHEBYSHEV),
    "chebyshev_polynomial_w": (lambda x: 2 * x + 1, _CHEBYSHEV),
    "hermite_polynomial_h": (lambda x: 2 * x, lambda x, n: (2 * x, 2 * n, 1.0)),
    "hermite_polynomial_he": (lambda x: x, lambda x, n: (x, n, 1.0)),
    "laguerre_polynomial_l": (lambda x: 1 - x, lambda x, n: (2 * n + (1 - x), n, n + 1)),
    "legendre_polynomial_p": (lambda x: x, lambda x, n: ((2 * n + 1) * x, n, n + 1)),
}
"""The polynomial of degree 1, and (a, b, c) such that `p[n + 1] = (a * p[n] - b * p[n - 1]) / c`."""


def orthogonal_polynomial(k: Kernel, out: Array, points: Array, degrees: Array, *, family: str) -> None:
    first, coefficients = POLYNOMIALS[family.removeprefix("shifted_")]
    with k.elements(out.shape) as index:
        x = points[index] * 2 - 1 if family.startswith("shifted_") else points[index]
        degree = degrees[index].trunc()
        in_range = (degree > -1) & (degree < 2.0**31)

        def step(done: UOp, previous: UOp, current: UOp) -> list[UOp]:
            a, b, c = coefficients(x, done + 1)
            return [current, ((a * current).detach() - b * previous) / c]

        value, _ = iterate(k, in_range.where(degree, 0), [x.const_like(1), first(x)], step)
        out[index] = in_range.where(value, ((degree > 0) & (degree < math.inf)).where(x.const_like(math.nan), 0))


def common_divisor(k: Kernel, out: Array, left: Array, right: Array, *, multiple: bool) -> None:
    """The greatest common divisor, or the least common multiple."""
    with k.elements(out.shape) as index:
        a, b = absolute(left[index]), absolute(right[index])
        pair = k.scratch(a.dtype, 2)
        pair[0], pair[1] = b, a
        # Euclid's algorithm takes fewer than 1.5 steps a bit.
        with k.loop(a.dtype.bitsize * 3 // 2), k.when(pair[1].ne(0)):
            pair[0], pair[1] = pair[1], fmod(pair[0], pair[1])
        out[index] = absolute(trunc_divide(a, pair[0]) * b) if multiple else pair[0]
