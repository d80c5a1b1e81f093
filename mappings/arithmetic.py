"""Sums, products, quotients and powers."""

from typing import Any

from tinygrad import UOp

from torchless.mappings.declare import pointwise


@pointwise("Tensor.__add__", "Tensor.__radd__", "Tensor.__iadd__", kinds="bifc")
def add(input: Any, other: Any) -> Any:
    return input + other


@pointwise(kinds="bifc", parameters=("alpha",))
def add_scaled(input: Any, other: Any, alpha: Any) -> Any:
    return input + other * alpha


@pointwise("Tensor.__sub__", "Tensor.__rsub__", "Tensor.__isub__", kinds="ifc")
def sub(input: Any, other: Any) -> Any:
    return input - other


@pointwise("mul", "mul_", "multiply", "multiply_", "Tensor.__mul__", "Tensor.__rmul__", "Tensor.__imul__", kinds="bifc")
def mul(input: Any, other: Any) -> Any:
    return input * other


@pointwise(
    "true_divide", "Tensor.__truediv__", "Tensor.__rtruediv__", "Tensor.__itruediv__", promote="float", kinds="fc"
)
def true_divide(input: Any, other: Any) -> Any:
    return input / other


@pointwise("neg", "neg_", "negative", "negative_", "Tensor.__neg__", kinds="ifc")
def neg(input: Any) -> Any:
    return -input


@pointwise("clamp", "clamp_", "clip", "clip_", kinds="if", rounds_numbers=True)
def clamp(input: UOp, min: UOp | None = None, max: UOp | None = None) -> UOp:
    raised = input if min is None else (input < min).where(min, input)
    return raised if max is None else (raised > max).where(max, raised)
