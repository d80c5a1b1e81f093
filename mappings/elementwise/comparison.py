"""Comparisons, tests of a value's class, and logic."""

import math
from collections.abc import Callable
from typing import Any

from tinygrad import UOp, dtypes

from torchless.mappings.elementwise.arithmetic import absolute
from torchless.mappings.language.declare import pointwise
from torchless.mappings.language.pairs import Complex, Value, parts
from torchless.mappings.math.floats import at_least, at_most, is_finite, is_float, is_infinite, sign_bit

_COMPARING = {"result": "bool", "rounds_numbers": True, "numbers": "not first", "takes_float8": True}


def _comparison(name: str, alias: str, kinds: str = "bif") -> Callable[[Any], Any]:
    names = name, f"{name}_", f"Tensor.__{name}__", alias, f"{alias}_"
    return pointwise(*names, kinds=kinds, **_COMPARING)


def _any_part(test: Callable[..., UOp], *values: Value) -> UOp:
    results = [test(*group) for group in zip(*map(parts, values), strict=True)]
    return results[0] | results[-1]


@_comparison("ne", "not_equal", "bifc")
def ne(input: Value, other: Value) -> UOp:
    return _any_part(UOp.ne, input, other)


@pointwise("eq", "eq_", kinds="bifc", **_COMPARING)
def eq(input: Value, other: Value) -> UOp:
    return ~ne(input, other)


@_comparison("lt", "less")
def lt(input: UOp, other: UOp) -> UOp:
    return ~input & other if input.dtype == dtypes.bool else input < other


@_comparison("gt", "greater")
def gt(input: UOp, other: UOp) -> UOp:
    return lt(other, input)


@_comparison("le", "less_equal")
def le(input: UOp, other: UOp) -> UOp:
    return at_most(input, other) if is_float(input) else ~lt(other, input)


@_comparison("ge", "greater_equal")
def ge(input: UOp, other: UOp) -> UOp:
    return at_least(input, other) if is_float(input) else ~lt(input, other)


def _float_test(test: Callable[[UOp], UOp], input: Value) -> UOp:
    return _any_part(test, input) if is_float(parts(input)[0]) else UOp.const(False, dtypes.bool)


@pointwise("isnan", result="bool", kinds="bifc", takes_float8=True)
def isnan(input: Value) -> UOp:
    return _float_test(UOp.isnan, input)


@pointwise("isinf", result="bool", kinds="bifc", takes_float8=True)
def isinf(input: Value) -> UOp:
    return _float_test(is_infinite, input)


@pointwise("isfinite", result="bool", kinds="bifc", takes_float8=True)
def isfinite(input: Value) -> UOp:
    return ~_float_test(lambda part: ~is_finite(part), input)


@pointwise("isposinf", result="bool")
def isposinf(input: UOp) -> UOp:
    return _float_test(lambda part: part.eq(math.inf), input)


@pointwise("isneginf", result="bool")
def isneginf(input: UOp) -> UOp:
    return _float_test(lambda part: part.eq(-math.inf), input)


@pointwise("isreal", result="bool", kinds="bifc")
def isreal(input: Value) -> UOp:
    return input.imag.eq(0) if isinstance(input, Complex) else UOp.const(True, dtypes.bool)


@pointwise("signbit", result="bool")
def signbit(input: UOp) -> UOp:
    return sign_bit(input) if is_float(input) else lt(input, input.const_like(0))


@pointwise(result="bool", promote="float", kinds="fc", parameters=("rtol", "atol"))
def isclose(input: Any, other: Any, rtol: Value, atol: Value, *, equal_nan: bool) -> UOp:
    error, allowed = absolute(input - other), parts(atol)[0] + absolute(other * parts(rtol)[0])
    close = eq(input, other) | (is_finite(error) & at_most(error, allowed))
    return close | (isnan(input) & isnan(other)) if equal_nan else close


def truth(input: Value) -> UOp:
    return _any_part(lambda part: part.cast(dtypes.bool), input)


@pointwise("logical_not", "logical_not_", result="bool", kinds="bifc")
def logical_not(input: Value) -> UOp:
    return ~truth(input)


@pointwise("logical_and", "logical_and_", result="bool", kinds="bifc", numbers="none")
def logical_and(input: Value, other: Value) -> UOp:
    return truth(input) & truth(other)


@pointwise("logical_or", "logical_or_", result="bool", kinds="bifc", numbers="none")
def logical_or(input: Value, other: Value) -> UOp:
    return truth(input) | truth(other)


@pointwise("logical_xor", "logical_xor_", result="bool", kinds="bifc", numbers="none")
def logical_xor(input: Value, other: Value) -> UOp:
    return truth(input) ^ truth(other)
