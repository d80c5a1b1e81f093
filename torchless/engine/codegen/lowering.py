"""Lowers tinygrad expressions to the instruction lists that its renderers take, keeping IEEE arithmetic.

tinygrad's own lowering simplifies algebra (`x * 0`, `x / x`, reordered constants), which changes results at NaN and
infinity, and takes most of a kernel's compile time. This one only spells out what a renderer lacks.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Container
from typing import Any

from tinygrad import UOp, dtypes
from tinygrad.codegen.decomp import transcendental
from tinygrad.codegen.decomp.op import floordiv_to_idiv, floormod_to_mod
from tinygrad.dtype import DType, bitcast, least_upper_dtype, truncate
from tinygrad.renderer import Renderer
from tinygrad.uop.ops import GroupOp, Ops

from torchless.engine.tinygrad_compat import Scalar

_BOOLEAN_FORMS = {Ops.ADD: Ops.OR, Ops.MAX: Ops.OR, Ops.MUL: Ops.AND}
_POLYNOMIALS = {Ops.EXP2: transcendental.xexp2, Ops.LOG2: transcendental.xlog2, Ops.SIN: transcendental.xsin}
_IDENTITIES = {Ops.ADD: 0, Ops.MUL: 1, Ops.FLOORDIV: 1, Ops.SHL: 0, Ops.SHR: 0}
_UNSIGNED = {1: dtypes.uint8, 2: dtypes.uint16, 4: dtypes.uint32, 8: dtypes.uint64}


def _simplified(node: UOp) -> UOp | int | None:
    """Integer arithmetic on constants alone, or with an operand that changes nothing."""
    if (identity := _IDENTITIES.get(node.op)) is None:
        return None
    left, right = (source.val if source.op is Ops.CONST else None for source in node.src)
    is_commutative = node.op in (Ops.ADD, Ops.MUL)
    if is_commutative and left is not None and right is not None:
        return int(left + right if node.op is Ops.ADD else left * right)
    return node.src[0] if right == identity else node.src[1] if is_commutative and left == identity else None


@functools.lru_cache(1024)
def _number(number: float, spelling: str) -> UOp:
    """The spelling tells 0 from False, 0.0 and -0.0."""
    return UOp.const(number)


class Instructions:
    """A kernel's body as it is written. Emitted values are opaque: nothing is rewritten across them."""

    has_exp2 = False  # an instruction for float32 that is good to two units in the last place

    def __init__(self, renderer: Renderer, index_dtype: DType) -> None:
        self.body: list[UOp] = []
        self.intrinsics: Container[str] = ()  # the functions that stand in for `mappings.language.intrinsics`
        self._native = renderer.code_for_op
        self._index_dtype = index_dtype
        self._serial = itertools.count()
        self._in_scope: dict[tuple[UOp, Any], UOp] = {}
        self._scopes: list[int] = []  # how many of those values each open scope began with
        self._emitted: set[UOp] = set()

    def emit(self, op: Ops, *sources: UOp, arg: Any = None, dtype: DType | None = None) -> UOp:
        # tinygrad merges equal nodes; the tag keeps apart, say, two loads on either side of a store.
        instruction = Scalar(op, dtype, sources, arg, next(self._serial))  # type: ignore[arg-type]
        self.body.append(instruction)
        return self.adopt(instruction)

    def adopt(self, value: UOp) -> UOp:
        self._emitted.add(value)
        return value

    def open_scope(self) -> None:
        self._scopes.append(len(self._in_scope))

    def close_scope(self) -> None:
        for _ in range(len(self._in_scope) - self._scopes.pop()):
            self._in_scope.popitem()

    def value(self, given: UOp | float, dtype: DType | None = None) -> UOp:
        """Emit what computes a value, in `dtype` if there is one."""
        if not isinstance(given, UOp):
            node = _number(given, str(given))
        elif (node := given) in self._emitted and (dtype is None or dtype is node.dtype):
            return node
        concrete = self._concrete(node.dtype, dtype)
        if node.op is Ops.CONST:
            concrete = dtype or concrete
        result = node if node in self._emitted else self._lookup(node, concrete)
        return result if dtype in (None, concrete) else self.value(result.cast(dtype))

    def _concrete(self, dtype: DType, wanted: DType | None) -> DType:
        if dtype is dtypes.weakint:
            return wanted if wanted is not None and dtypes.is_int(wanted) else self._index_dtype
        if dtype is dtypes.weakfloat:
            return wanted if wanted is not None and dtypes.is_float(wanted) else dtypes.float32
        return dtype

    def _lookup(self, node: UOp, dtype: DType) -> UOp:
        if (known := self._in_scope.get((node, dtype))) is None:
            known = self._in_scope[node, dtype] = self._lower(node, dtype)
        return known

    def _lower(self, node: UOp, dtype: DType) -> UOp:
        op, sources = node.op, node.src
        if op is Ops.CONST:
            return self._constant(node.val, dtype)
        if op is Ops.NOOP and node.arg in self.intrinsics:
            call = self._call(node.arg, len(sources) - 1)
            return self.emit(Ops.CUSTOM, *map(self.value, sources[1:]), arg=call, dtype=node.dtype)
        if op in (Ops.DETACH, Ops.NOOP):
            return self.value(sources[0], dtype)
        if op is Ops.CAST:
            return self._cast(sources[0], dtype)
        if op is Ops.BITCAST:
            return self.emit(op, self.value(sources[0]), arg=dtype, dtype=dtype)
        if op is Ops.WHERE and sources[0].is_variable and sources[0].arg.name == "has_exp2":
            return self.value(sources[1 if self.has_exp2 else 2], dtype)  # see `mappings.elementwise.elementary`
        if op is Ops.WHERE:
            return self.emit(
                op, self.value(sources[0]), *(self.value(source, dtype) for source in sources[1:]), dtype=dtype
            )
        if op in GroupOp.Comparison:
            common = self._concrete(least_upper_dtype(sources[0].dtype, sources[1].dtype), None)
            return self.emit(op, *(self.value(source, common) for source in sources), dtype=dtypes.bool)
        if op not in GroupOp.ALU:
            raise NotImplementedError(f"{op} cannot appear in an expression over single values")
        if dtypes.is_int(dtype) and (simpler := _simplified(node)) is not None:
            return self.value(simpler, dtype)
        if dtypes.is_float(dtype) and (fused := self._fused_float(op, sources, dtype)) is not None:
            return fused
        return self._arithmetic(op, [self.value(source, dtype) for source in sources], dtype)

    def _call(self, intrinsic: str, operands: int) -> str:
        return f"{intrinsic}({', '.join(['{}'] * operands)})"

    def _constant(self, number: float, dtype: DType) -> UOp:
        number = dtype.const(truncate[dtype](number) if dtypes.is_int(dtype) and isinstance(number, int) else number)
        if dtype in (dtypes.int32, dtypes.int64) and number == dtype.min:  # C has no literal for it
            return self.emit(Ops.BITCAST, self._constant(-number, _UNSIGNED[dtype.itemsize]), arg=dtype)
        if dtypes.is_float(dtype) and "e" in str(number) and "." not in str(number):  # nor LLVM for 1e-05
            bits = bitcast(number, dtype, _UNSIGNED[dtype.itemsize])
            return self.emit(Ops.BITCAST, self._constant(bits, _UNSIGNED[dtype.itemsize]), arg=dtype)
        return self.emit(Ops.CAST, _number(number, str(number)), arg=dtype, dtype=dtype)

    def _cast(self, source: UOp, dtype: DType) -> UOp:
        if source.op is Ops.CONST:
            return self._constant(source.val, dtype)
        value = self.value(source, self._concrete(source.dtype, dtype))
        if value.dtype == dtype:
            return value
        return self.value(value.ne(0)) if dtype == dtypes.bool else self.emit(Ops.CAST, value, arg=dtype, dtype=dtype)

    def _fused_float(self, op: Ops, sources: tuple[UOp, ...], dtype: DType) -> UOp | None:
        """tinygrad spells `a / b` as `a * (1 / b)`, which rounds twice; and `a * b + c` may round once."""
        if op is Ops.MUL and self._is_open(sources[1], Ops.RECIPROCAL):
            return self.emit(Ops.FDIV, self.value(sources[0], dtype), self.value(sources[1].src[0], dtype))
        if op is Ops.ADD and Ops.MULACC in self._native:
            for product, addend in (sources, sources[::-1]):
                if self._is_open(product, Ops.MUL) and not self._is_open(product.src[1], Ops.RECIPROCAL):
                    operands = [self.value(source, dtype) for source in (*product.src, addend)]
                    return self.emit(Ops.MULACC, *operands, dtype=dtype)
        return None

    def _is_native(self, op: Ops, dtype: DType) -> bool:
        """Whether the target has this transcendental function."""
        return op in self._native

    def _is_open(self, node: UOp, op: Ops) -> bool:
        return node.op is op and node not in self._emitted

    def _arithmetic(self, op: Ops, operands: list[UOp], dtype: DType) -> UOp:
        first, last = operands[0], operands[-1]
        if dtype == dtypes.bool:
            return self.emit(_BOOLEAN_FORMS.get(op, op), *operands)
        if op is Ops.RECIPROCAL:
            return self.emit(Ops.FDIV, self.value(1, dtype), first)
        if op is Ops.TRUNC and not dtypes.is_float(dtype):
            return first
        if op is Ops.MAX and not dtypes.is_float(dtype):
            return self._select_by(last, first, first, last)
        if op is Ops.MAX and op not in self._native:
            return self.value(((first > last) | first.ne(first)).where(first, last))
        if op in (Ops.FLOORDIV, Ops.FLOORMOD):
            return self.value((floordiv_to_idiv if op is Ops.FLOORDIV else floormod_to_mod)(first, last), dtype)
        if op is Ops.POW:
            return self.value(transcendental.xpow(first, last), dtype)
        if op in _POLYNOMIALS and not self._is_native(op, dtype):
            return self.value(_POLYNOMIALS[op](first), dtype)
        return self.emit(op, *operands, dtype=dtype)

    def _select_by(self, smaller: UOp, larger: UOp, chosen: UOp, other: UOp) -> UOp:
        condition = self.emit(Ops.CMPLT, smaller, larger, dtype=dtypes.bool)
        return self.emit(Ops.WHERE, condition, chosen, other, dtype=chosen.dtype)


class InstructionsWithExp2(Instructions):
    has_exp2 = True
