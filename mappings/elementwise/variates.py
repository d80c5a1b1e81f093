"""Steps of samplers."""

import math

from tinygrad import UOp

from torchless.mappings.elementwise.elementary import log1p
from torchless.mappings.language.declare import pointwise


@pointwise(kinds="f", differentiable=False)
def as_weight(input: UOp) -> UOp:
    """Infinity stands for all that cannot weigh a category."""
    return ((input > 0) | input.eq(0)).where(input, math.inf)


@pointwise(kinds="f", differentiable=False)
def exponential(unit: UOp, rate: UOp) -> UOp:
    """From a uniform value in [0, 1)."""
    return log1p(-unit) / -rate
