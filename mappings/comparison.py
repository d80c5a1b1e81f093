"""Comparisons, and choosing by their results."""

from tinygrad import UOp

from torchless.mappings.declare import pointwise
from torchless.mappings.pairs import Value, select


@pointwise("eq", "eq_", "Tensor.__eq__", result="bool", rounds_numbers=True)
def eq(input: UOp, other: UOp) -> UOp:
    return input.eq(other)


@pointwise("lt", "lt_", "Tensor.__lt__", result="bool", rounds_numbers=True)
def lt(input: UOp, other: UOp) -> UOp:
    return input < other


@pointwise("gt", "gt_", "Tensor.__gt__", result="bool", rounds_numbers=True)
def gt(input: UOp, other: UOp) -> UOp:
    return input > other


@pointwise("torch.where", kinds="bifc", masks=("condition",))
def where(condition: UOp, input: Value, other: Value) -> Value:
    return select(condition, input, other)
