"""Elementwise arithmetic whose signatures or checks go beyond its mappings'."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from torchless.core.dispatch.batching import all_samples
from torchless.core.dispatch.traits import autocast
from torchless.core.forms.registry import for_operators, op, op_family
from torchless.core.primitives.pointwise import NotAnOperand, Pointwise, elementwise
from torchless.core.tensor import Tensor, dtypes
from torchless.mappings.elementwise import arithmetic, powers, rounding
from torchless.mappings.language.declare import DECLARATIONS, everywhere, operators

Binary = Callable[[Any, Any], Tensor]

_add, _mul, _divide = (
    elementwise(mapping).of_two for mapping in (arithmetic.add, arithmetic.mul, arithmetic.true_divide)
)
_add_scaled, _reciprocal = elementwise(arithmetic.add_scaled), elementwise(arithmetic.reciprocal)
_neg, _power = elementwise(arithmetic.neg).of_one, elementwise(powers.power)
_SMALL_POWERS = {exponent: elementwise(powers.small_power, exponent=exponent) for exponent in (2, 3, -2)}
_SIMPLE_POWERS = _SMALL_POWERS | {0.5: elementwise(powers.sqrt), -0.5: elementwise(powers.rsqrt), -1: _reciprocal}


def _dtype_of(operand: Any) -> dtypes.dtype:
    dtype = operand._layout.dtype if isinstance(operand, Tensor) else dtypes.of_number(type(operand))
    if dtype is None:
        raise NotAnOperand(f"expected a Tensor or a number, not {type(operand).__name__}")
    return dtype


def require_tensors(name: str, *operands: Any) -> None:
    for operand in operands:
        if not isinstance(operand, Tensor):
            raise TypeError(f"{name}(): expected a Tensor, not {type(operand).__name__}")


def common_dtype(*operands: Any) -> dtypes.dtype:
    groups: tuple[list[dtypes.dtype], ...] = [], [], []
    for operand in operands:
        groups[(0 if operand._layout.shape else 1) if isinstance(operand, Tensor) else 2].append(_dtype_of(operand))
    return dtypes.result_type(*groups)


@op("torch.result_type")
def result_type(tensor: Any, other: Any) -> dtypes.dtype:
    return common_dtype(tensor, other)


@op("torch.promote_types")
def promote_types(type1: dtypes.dtype, type2: dtypes.dtype) -> dtypes.dtype:
    return dtypes.promote_types(dtypes.parse(type1), dtypes.parse(type2))


@op("torch.can_cast")
def can_cast(from_: dtypes.dtype, to: dtypes.dtype) -> bool:
    return dtypes.can_cast(dtypes.parse(from_), dtypes.parse(to))


def _scaled_sum(input: Any, other: Any, alpha: Any) -> Tensor:
    if type(alpha) is float and isinstance(input, Tensor) and input._layout.dtype._kind == "f":
        return _add_scaled(input, other, alpha)
    result, kind = common_dtype(input, other), _dtype_of(alpha)._kind
    if kind == "b" and result is not dtypes.bool:
        raise RuntimeError("Boolean alpha only supported for Boolean results.")
    if kind in "fc" and result._kind in "bi":
        raise RuntimeError("A sum of integers needs an integer alpha.")
    if kind == "c" and not result.is_complex:
        raise RuntimeError("A sum of real values needs a real alpha.")
    return _add_scaled(input, other, alpha)


@op("add", "add_")
@for_operators(_add)
def add(input: Tensor, other: Any, addend: Tensor | None = None, *, alpha: Any = 1) -> Tensor:
    if addend is not None:
        return _scaled_sum(input, addend, other)  # the old `add(input, alpha, other)`, which optimisers still use
    return _add(input, other) if type(alpha) is int and alpha == 1 else _scaled_sum(input, other, alpha)


def _refuse_bool(*kinds: dtypes.dtype | None) -> None:
    if dtypes.bool in kinds:
        raise RuntimeError(
            "Subtraction, the `-` operator, with a bool tensor is not supported. "
            "To invert a mask, use `~` or `logical_not()`; to compare two, use `^` or `logical_xor()`."
        )


_sub = Pointwise(DECLARATIONS[arithmetic.sub], {}, _refuse_bool).of_two


@op("sub", "sub_", "subtract", "subtract_", *operators("sub"))
@for_operators(_sub)
def sub(input: Tensor, other: Any, *, alpha: Any = 1) -> Tensor:
    if type(alpha) is int and alpha == 1:
        return _sub(input, other)
    _refuse_bool(_dtype_of(input), _dtype_of(other))
    return _scaled_sum(input, other, alpha if isinstance(alpha, bool) else -alpha)


@op("torch.rsub")
def rsub(input: Tensor, other: Any, *, alpha: Any = 1) -> Tensor:
    require_tensors("rsub", input)
    return sub(other, input, alpha=alpha)


@op("mul", "mul_", "multiply", "multiply_", "Tensor.__mul__", "Tensor.__imul__")
@for_operators(_mul)
def mul(input: Tensor, other: Any) -> Tensor:
    return _mul(input, other)


@op("true_divide", "true_divide_", "Tensor.__truediv__", "Tensor.__itruediv__", "Tensor.__div__")
@for_operators(_divide)
def true_divide(input: Tensor, other: Any) -> Tensor:
    return _divide(input, other)


# To round as PyTorch does, these keep the number on the right, and `number / tensor` goes through the reciprocal.
op("Tensor.__rmul__")(for_operators(_mul, reflected=_mul)(lambda number, tensor: _mul(tensor, number)))


@op("Tensor.__rtruediv__")
@autocast(gpu="float32")
def _divided_into(number: Any, tensor: Tensor) -> Tensor:
    return _reciprocal(tensor) * number if isinstance(number, np.ndarray) else _mul(_reciprocal(tensor), number)


op("Tensor.__rdiv__")(lambda input, other: _divided_into(other, input))


@op(*everywhere("neg", "negative"), "Tensor.__neg__")
def neg(input: Tensor) -> Tensor:
    if _dtype_of(input) is dtypes.bool:
        raise RuntimeError("Negation, the `-` operator, on a bool tensor is not supported. To invert a mask, use `~`.")
    return _neg(input)


@op("positive", "Tensor.__pos__")
def positive(input: Tensor) -> Tensor:
    if input.dtype is dtypes.bool:
        raise RuntimeError("The `+` operator, on a bool tensor is not supported.")
    return input


def _refusing_zero(mapping: Callable[..., Any]) -> Binary:
    """As in PyTorch, an integer division by zero raises on the CPU only: a GPU would have to be waited for."""
    divide = elementwise(mapping)

    def checked(input: Any, other: Any) -> Tensor:
        result = divide(input, other)
        layout = result._layout
        if layout.dtype._kind != "i" or layout.device.type != "cpu" or not layout.numel:
            return result
        span = 1 << 8 * layout.dtype.itemsize
        if not (all_samples(other).all() if isinstance(other, Tensor) else int(other) % span):
            raise RuntimeError("ZeroDivisionError")
        return result

    return checked


_floor_divide = op("floor_divide", "floor_divide_", *operators("floordiv"))(_refusing_zero(rounding.floor_divide))
op("remainder", "remainder_", *operators("mod"))(_refusing_zero(rounding.remainder))
op("fmod", "fmod_")(_refusing_zero(rounding.fmod))
_whole_part = _refusing_zero(rounding.trunc_divide)


def _trunc_divide(input: Any, other: Any) -> Tensor:
    is_many = isinstance(other, Tensor) and other.numel() > 1
    if is_many and common_dtype(input, other) in (dtypes.float16, dtypes.bfloat16):
        return _divide(input, other).trunc()  # in half precision, the quotient is rounded first
    return _whole_part(input, other)


_DIVISIONS = {None: _divide, "floor": _floor_divide, "trunc": _trunc_divide}


@op("div", "div_", "divide", "divide_")
def div(input: Tensor, other: Any, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode not in _DIVISIONS:
        raise RuntimeError(f"div: the rounding modes are None, 'trunc' and 'floor', not '{rounding_mode}'")
    return _DIVISIONS[rounding_mode](input, other)


@op(*everywhere("round"), "torch.special.round")
def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    if not decimals:
        return elementwise(rounding.round_to_even)(input)
    return elementwise(rounding.round_decimals, left_of_point=decimals < 0)(input, 10.0 ** abs(decimals))


@op("pow", "pow_", *operators("pow"))
@autocast(gpu="float32")
def pow(input: Any, exponent: Any) -> Tensor:
    if isinstance(input, Tensor) and not isinstance(exponent, Tensor):
        base, dtype = input, input._layout.dtype
        if dtype._kind != "f" or type(exponent) not in (int, float):
            given = _dtype_of(exponent)
            if dtype._kind in "bi" and given._kind == "i" and exponent < 0:
                raise RuntimeError("Integers to negative integer powers are not allowed.")
            base = input if dtype._rank >= given._rank else input.to(common_dtype(input, exponent))
        if exponent in (3, -2) and base.dtype is dtypes.bfloat16:  # PyTorch rounds the square
            return _mul(square(base), base) if exponent == 3 else _reciprocal(square(base))
        if exponent in _SIMPLE_POWERS:
            return _SIMPLE_POWERS[exponent].of_one(base)
        if exponent == 1:
            return base.clone()
    return _power(input, exponent)


@op(*everywhere("square"))
@autocast(gpu="float32")
def square(input: Tensor) -> Tensor:
    return pow(input, 2)


@op("float_power")
def float_power(input: Any, exponent: Any) -> Tensor:
    wide = dtypes.complex128 if common_dtype(input, exponent).is_complex else dtypes.float64
    return pow(*(operand.to(wide) if isinstance(operand, Tensor) else operand for operand in (input, exponent)))


@op("float_power_")
def float_power_(input: Tensor, exponent: Any) -> Tensor:
    if input.dtype is not (dtypes.complex128 if common_dtype(input, exponent).is_complex else dtypes.float64):
        raise RuntimeError(f"the base given to float_power_ has dtype {input.dtype}, which cannot hold the result")
    return input.pow_(exponent)


@op_family("addcmul", "addcmul_", "addcdiv", "addcdiv_")
@autocast(gpu="widest")
def _add_combined(
    name: str, input: Tensor, tensor1: Any, tensor2: Tensor, last: Tensor | None = None, *, value: Any = 1
) -> Tensor:
    if last is not None:  # the old order, which optimisers still use
        value, tensor1, tensor2 = tensor1, tensor2, last
    if name == "addcdiv" and tensor1.dtype._kind in "bi" and tensor2.dtype._kind in "bi":
        raise RuntimeError("Integer division with addcdiv is not supported. Divide with torch.div, and then add.")
    return elementwise(getattr(arithmetic, name))(input, tensor1, tensor2, value)


@op("lerp", "lerp_")
def lerp(input: Tensor, end: Tensor, weight: Any) -> Tensor:
    for name, operand in (("end", end), ("weight", weight)):
        if isinstance(operand, Tensor) and operand.dtype is not input.dtype and (operand is end or operand.ndim):
            raise RuntimeError(f"expected dtype {input.dtype} for `{name}` but got dtype {operand.dtype}")
    return elementwise(arithmetic.lerp)(input, end, weight.to(input.dtype) if isinstance(weight, Tensor) else weight)
