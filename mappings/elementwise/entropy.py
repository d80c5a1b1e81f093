"""Logarithms of probabilities, with their limits at zero."""

import math

from tinygrad import UOp

from torchless.mappings.elementwise.elementary import log, log1p
from torchless.mappings.language.declare import everywhere, gradient, pointwise
from torchless.mappings.math.floats import at_least, at_most


def _weighted(weight: UOp, logarithm: UOp, operand: UOp) -> UOp:
    return (weight.eq(0) & ~operand.isnan()).where(0, weight * logarithm)


def _weighted_gradient(grad: UOp, weight: UOp, logarithm: UOp, operand: UOp) -> tuple[UOp, UOp]:
    return (weight.eq(0) & at_most(operand, 0)).where(0, _weighted(grad, logarithm, operand)), grad * weight / operand


@pointwise(*everywhere("xlogy"), "torch.special.xlogy", promote="float", rounds_numbers=True, numbers="not all")
@gradient(lambda grad, result, input, other: _weighted_gradient(grad, input, log(other), other))
def xlogy(input: UOp, other: UOp) -> UOp:
    return _weighted(input, log(other), other)


@pointwise("torch.special.xlog1py", promote="float", rounds_numbers=True, numbers="not all")
@gradient(lambda grad, result, input, other: _weighted_gradient(grad, input, log1p(other), other + 1))
def xlog1py(input: UOp, other: UOp) -> UOp:
    return _weighted(input, log1p(other), other)


@pointwise("torch.special.entr", promote="float")
@gradient(lambda grad, result, input: grad * -(1 + log(input)))
def entr(input: UOp) -> UOp:
    return (input < 0).where(-math.inf, input.eq(0).where(0, -input * log(input)))


def _logit_slope(grad: UOp, x: UOp, margin: UOp | float, outside: float) -> UOp:
    return (at_least(x, margin) & at_most(x, 1 - margin)).where(grad / (x * (1 - x)), outside)


@gradient(lambda grad, result, x: _logit_slope(grad, x, 0, math.nan))
def _log_odds(x: UOp) -> UOp:
    return log(x / (1 - x))


@gradient(lambda grad, result, x, eps: (_logit_slope(grad, x, eps, 0), None))
def _limited_log_odds(x: UOp, eps: UOp) -> UOp:
    return _log_odds((x < eps).where(eps, (x > 1 - eps).where(1 - eps, x)))


@pointwise(*everywhere("logit"), "torch.special.logit", promote="float", parameters=("eps",))
def logit(input: UOp, eps: UOp | None = None) -> UOp:
    return _log_odds(input) if eps is None else _limited_log_odds(input, (eps < 0).where(-math.inf, eps))
