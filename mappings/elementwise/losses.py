"""The losses that compare each value with its target, before they are weighted and reduced."""

from tinygrad import UOp

from torchless.mappings.elementwise.activations import logsigmoid
from torchless.mappings.elementwise.elementary import log, log1p
from torchless.mappings.language.declare import gradient, pointwise
from torchless.mappings.math.floats import at_least, at_most, magnitude

_LEAST_LOG, _LEAST_VARIANCE = -100, 1e-12


@pointwise(kinds="f")
def squared_error(input: UOp, target: UOp) -> UOp:
    return (input - target) * (input - target)


def _limited_slope(grad: UOp, result: UOp, difference: UOp, width: UOp) -> tuple[UOp, None]:
    inside = at_most(difference, -width).where(-grad, grad * difference / width)
    return at_least(difference, width).where(grad, inside), None


@gradient(_limited_slope)
def _smoothed(difference: UOp, width: UOp) -> UOp:
    distance = magnitude(difference)
    return (distance < width).where(0.5 * distance * distance / width, distance - 0.5 * width)


@pointwise(kinds="f", parameters=("width",))
def smoothed_error(input: UOp, target: UOp, width: UOp) -> UOp:
    return _smoothed(input - target, width)


@pointwise(result="bool", differentiable=False)
def is_no_probability(input: UOp) -> UOp:
    return ~(at_least(input, 0) & at_most(input, 1))


def _entropy_slopes(grad: UOp, result: UOp, input: UOp, target: UOp) -> tuple[UOp, UOp]:
    """At 0 and 1 the slope is infinite, and PyTorch limits it."""
    variance = (1 - input) * input
    variance = (variance < _LEAST_VARIANCE).where(_LEAST_VARIANCE, variance)
    return grad * (input - target) / variance, -grad * log(input / (1 - input))


@pointwise(kinds="f")
@gradient(_entropy_slopes)
def cross_entropy(input: UOp, target: UOp) -> UOp:
    return (target - 1) * log1p(-input).maximum(_LEAST_LOG) - target * log(input).maximum(_LEAST_LOG)


@pointwise(kinds="f")
def cross_entropy_of_logits(input: UOp, target: UOp, pos_weight: UOp | None) -> UOp:
    log_sigmoid = logsigmoid(input)
    return (1 - target) * input - (log_sigmoid if pos_weight is None else log_sigmoid * ((pos_weight - 1) * target + 1))
