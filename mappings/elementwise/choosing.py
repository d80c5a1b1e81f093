"""Ops whose result is one of their operands."""

import math

from tinygrad import UOp

from torchless.mappings.elementwise.comparison import gt, isnan, lt
from torchless.mappings.language.declare import everywhere, gradient, pointwise
from torchless.mappings.language.pairs import Value, from_parts, parts, select
from torchless.mappings.math.floats import at_least, at_most, is_finite, is_float


@pointwise(kinds="bifc", masks=("condition",), takes_float8=True)
def where(condition: UOp, input: Value, other: Value) -> Value:
    return select(condition, input, other)


@pointwise(kinds="bifc", masks=("mask",), parameters=("value",), takes_float8=True)
def masked_fill(input: Value, mask: UOp, value: Value) -> Value:
    return select(mask, value, input)


def _shared_at_ties(grad: UOp, first_loses: UOp, second_loses: UOp, tie: UOp) -> tuple[UOp, UOp]:
    share = tie.where(grad * 0.5, grad)
    return first_loses.where(0, share), second_loses.where(0, share)


@pointwise("maximum", numbers="none")
@gradient(lambda grad, result, input, other: _shared_at_ties(grad, input < other, other < input, input.eq(other)))
def maximum(input: UOp, other: UOp) -> UOp:
    return input.maximum(other)


@pointwise("minimum", numbers="none")
@gradient(lambda grad, result, input, other: _shared_at_ties(grad, input > other, other > input, input.eq(other)))
def minimum(input: UOp, other: UOp) -> UOp:
    return (lt(input, other) | isnan(input)).where(input, other)


@pointwise("fmax", numbers="none")
def fmax(input: UOp, other: UOp) -> UOp:
    return (gt(input, other) | input.eq(other) | isnan(other)).where(input, other)


@pointwise("fmin", numbers="none")
def fmin(input: UOp, other: UOp) -> UOp:
    return (lt(input, other) | input.eq(other) | isnan(other)).where(input, other)


@pointwise(*everywhere("clamp_min"), rounds_numbers=True, numbers="not first")
@gradient(lambda grad, result, input, min: (at_least(input, min).where(grad, 0), (input < min).where(grad, 0)))
def clamp_min(input: UOp, min: UOp) -> UOp:
    return (lt(input, min) | isnan(min)).where(min, input)


@pointwise(*everywhere("clamp_max"), rounds_numbers=True, numbers="not first")
@gradient(lambda grad, result, input, max: (at_most(input, max).where(grad, 0), (input > max).where(grad, 0)))
def clamp_max(input: UOp, max: UOp) -> UOp:
    return (gt(input, max) | isnan(max)).where(max, input)


def _clamp_gradient(grad: UOp, result: UOp, input: UOp, min: UOp, max: UOp) -> tuple[UOp, ...]:
    chosen = at_least(input, min) & at_most(input, max), (input < min) & (min < max), (input > max) | (max < min)
    return tuple(mask.where(grad, 0) for mask in chosen)


@pointwise(kinds="if", rounds_numbers=True, numbers="not first")
@gradient(_clamp_gradient)
def clamp(input: UOp, min: UOp, max: UOp) -> UOp:
    return clamp_max(clamp_min(input, min), max)


@pointwise()
def heaviside(input: UOp, values: UOp) -> UOp:
    return input.eq(0).where(values, gt(input, input.const_like(0)).cast(input.dtype))


@pointwise(kinds="bifc", parameters=("nan", "posinf", "neginf"))
def nan_to_num(input: Value, nan: Value, posinf: Value, neginf: Value) -> Value:
    for_nan, above, below = (parts(value)[0] for value in (nan, posinf, neginf))

    def replaced(part: UOp) -> UOp:
        return is_finite(part).where(part, part.isnan().where(for_nan, part.eq(math.inf).where(above, below)))

    return from_parts([replaced(part) if is_float(part) else part for part in parts(input)])
