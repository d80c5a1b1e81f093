"""Explicit vectors on the CPU, for the few kernels that LLVM cannot vectorise well by itself.

To tinygrad a vector is one value, so mappings compute with vectors as they do with single values, and may mix the two.
A vector may be longer than a register.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from tinygrad import UOp, dtypes
from tinygrad.dtype import DType
from tinygrad.renderer import Renderer
from tinygrad.renderer.llvmir import lcast, ldt, lop
from tinygrad.uop.ops import GroupOp, Ops

from torchless.engine.codegen import llvm
from torchless.engine.codegen.lowering import Instructions

_INTRINSICS = llvm.INTRINSICS | {Ops.TRUNC: "trunc"}
# By the lanes of a vector. Only Arm has such instructions and no more than four.
_PAIR_DOTS = {16: "x86.avx512bf16.dpbf16ps.512", 4: "aarch64.neon.bfdot.v4f32.v8bf16"}
_QUAD_DOTS = {16: "x86.avx512.vpdpbusd.512", 8: "x86.avx512.vpdpbusd.256", 4: "aarch64.neon.sdot.v4i32.v16i8"}


@functools.cache
def vector_type(dtype: DType, width: int) -> str:
    return f"<{width} x {ldt(dtype)}>"


def _constants(kind: str, numbers: Sequence[int]) -> str:
    return f"<{len(numbers)} x {kind}> <{', '.join(f'{kind} {number}' for number in numbers)}>"


def _has_older_signatures() -> bool:
    """LLVM 22 changed the operands of masked loads and of x86's dot products of bytes."""
    from llvmlite.binding import llvm_version_info

    return bool(llvm_version_info < (22,))


def _aligned_address() -> str:
    return "{0}, i32 4" if _has_older_signatures() else "align 4 {0}"


def _inverted(node: UOp) -> UOp | None:
    """What the node is the bitwise inverse of."""
    return node.src[0] if node.op is Ops.XOR and node.src[1].op is Ops.CONST and node.src[1].val == -1 else None


class VectorInstructions(Instructions):
    def __init__(self, renderer: Renderer, index_dtype: DType) -> None:
        super().__init__(renderer, index_dtype)
        self._widths: dict[UOp, int] = {}

    def emit(self, op: Ops, *sources: UOp, arg: Any = None, dtype: DType | None = None) -> UOp:
        if self._widths.keys().isdisjoint(sources):
            return super().emit(op, *sources, arg=arg, dtype=dtype)
        width = max([self._widths.get(source, 0) for source in sources])
        element = sources[-1].dtype
        kind = vector_type(element, width)
        if op is Ops.STORE:
            text = f"  store {kind} {{1}}, ptr {{0}}, align {min(sources[0].dtype.itemsize, 4)}"
            return super().emit(Ops.CUSTOM, *sources, arg=text, dtype=dtypes.void)
        if op in (Ops.CAST, Ops.BITCAST):
            name = "bitcast" if op is Ops.BITCAST or ldt(arg) == ldt(element) else lcast(element, arg)
            return self._result(f"{name} {kind} {{0}} to {vector_type(arg, width)}", sources, width, arg)
        operands = [source if source in self._widths else self._splat(source, width) for source in sources]
        if op is Ops.WHERE:
            return self._result(f"select <{width} x i1> {{0}}, {kind} {{1}}, {kind} {{2}}", operands, width, element)
        if op in _INTRINSICS:
            listed = ", ".join(f"{kind} {{{at}}}" for at in range(len(operands)))
            text = f"call {kind} @llvm.{_INTRINSICS[op]}.v{width}f{element.bitsize}({listed})"
        else:
            name = llvm.FLOAT_INSTRUCTIONS[op] if dtypes.is_float(element) else lop[element][op].removesuffix(" nsw")
            text = f"{name} {kind} {{0}}, {{1}}"
        return self._result(text, operands, width, dtypes.bool if op in GroupOp.Comparison else element)

    def _lower(self, node: UOp, dtype: DType) -> UOp:
        """Shorter forms of the arithmetic on indices, which is most of a kernel's source."""
        divides = node.op in (Ops.FLOORDIV, Ops.FLOORMOD) and dtypes.is_int(dtype) and node.src[1].op is Ops.CONST
        if divides and (divisor := node.src[1].val) > 1 and divisor.bit_count() == 1:
            op, number = (Ops.SHR, divisor.bit_length() - 1) if node.op is Ops.FLOORDIV else (Ops.AND, divisor - 1)
            return self.emit(op, self.value(node.src[0], dtype), self.value(number, dtype), dtype=dtype)
        if dtype in dtypes.sints and (larger := _inverted(node)) is not None and self._is_open(larger, Ops.MAX):
            first, second = map(_inverted, larger.src)
            if first is not None and second is not None:  # tinygrad's spelling of a minimum
                first, second = self.value(first, dtype), self.value(second, dtype)
                return self._select_by(first, second, first, second)
        return super()._lower(node, dtype)

    def load(self, address: UOp, width: int, dtype: DType = dtypes.float32) -> UOp:
        text = f"load {vector_type(dtype, width)}, ptr {{0}}, align {address.dtype.itemsize}"
        return self._result(text, [address], width, dtype)

    def lane_numbers(self, width: int) -> UOp:
        return self._result(f"add {_constants('i64', range(width))}, zeroinitializer", [], width, dtypes.int64)

    def load_some(self, address: UOp, stride: UOp | int, first: UOp, end: UOp, rest: UOp) -> UOp:
        width = self._widths[rest]
        floats, flags = f"<{width} x float>", f"<{width} x i1>"
        if isinstance(stride, int) and stride in (1, 2):
            return self._load_neighbours(address, stride, first, end, rest)
        lanes = _constants("i64", range(width))
        offsets = self._result(f"mul {lanes}, {{0}}", [self._splat(self.value(stride, dtypes.int64), width)], 0)
        places = self._result(f"getelementptr float, ptr {{0}}, <{width} x i64> {{1}}", [address, offsets], 0)
        operands = f"<{width} x ptr> {_aligned_address()}, {flags} {{1}}, {floats} {{2}}"
        text = f"call {floats} @llvm.masked.gather.v{width}f32.v{width}p0({operands})"
        return self._result(text, [places, self._mask(width, 1, first, end), rest], width)

    def _load_neighbours(self, address: UOp, stride: int, first: UOp, end: UOp, rest: UOp) -> UOp:
        width = self._widths[rest]
        count, floats = width * stride, f"<{width * stride} x float>"
        wanted = self._mask(width, stride, first, end)
        spread = _constants("i32", [at // stride for at in range(count)])
        rest = self._result(f"shufflevector <{width} x float> {{0}}, <{width} x float> poison, {spread}", [rest], 0)
        operands = f"ptr {_aligned_address()}, <{count} x i1> {{1}}, {floats} {{2}}"
        values = self._result(f"call {floats} @llvm.masked.load.v{count}f32.p0({operands})", [address, wanted, rest], 0)
        picked = _constants("i32", range(0, count, stride))
        return self._result(f"shufflevector {floats} {{0}}, {floats} poison, {picked}", [values], width)

    def _mask(self, width: int, stride: int, first: UOp, end: UOp) -> UOp:
        """Made from bits: LLVM would repeat a comparison of vectors in every loop that uses it."""
        one, count = UOp.const(1, dtypes.int64), width * stride
        low, high = (one << (bound.maximum(0).minimum(width) * stride) for bound in (first, end))
        bits = self.value(-low & (high - 1) & sum(1 << at for at in range(0, count, stride)))
        narrow = self._result(f"trunc i64 {{0}} to i{count}", [bits], 0)
        return self._result(f"bitcast i{count} {{0}} to <{count} x i1>", [narrow], 0)

    def _splat(self, value: UOp, width: int) -> UOp:
        if (known := self._in_scope.get((value, width))) is None:
            kind = f"<{width} x {ldt(value.dtype)}>"
            one = self._result(f"insertelement {kind} poison, {ldt(value.dtype)} {{0}}, i32 0", [value], 0)
            text = f"shufflevector {kind} {{0}}, {kind} poison, <{width} x i32> zeroinitializer"
            known = self._in_scope[value, width] = self._result(text, [one], width, value.dtype)
        return known

    def join(self, given: Sequence[UOp | float]) -> UOp:
        if all(each is given[0] for each in given):
            return self._splat(self.value(given[0], dtypes.float32), len(given))
        values = [self.value(each, dtypes.float32) for each in given]
        width, kind = len(values), f"<{len(values)} x float>"
        vector = self._result(f"insertelement {kind} poison, float {{0}}, i32 0", values[:1], width)
        for lane, value in enumerate(values[1:], 1):
            vector = self._result(f"insertelement {kind} {{0}}, float {{1}}, i32 {lane}", [vector, value], width)
        return vector

    def split(self, vector: UOp) -> list[UOp]:
        width = self._widths[vector := self.value(vector)]
        return [self._result(f"extractelement <{width} x float> {{0}}, i32 {at}", [vector], 0) for at in range(width)]

    def shuffle(self, left: UOp, right: UOp, picks: Sequence[int]) -> UOp:
        left = self.value(left)
        kind = vector_type(left.dtype, self._widths[left])
        text = f"shufflevector {kind} {{0}}, {kind} {{1}}, {_constants('i32', picks)}"
        return self._result(text, [left, right], len(picks), left.dtype)

    def total(self, vector: UOp) -> UOp:
        vector = self.value(vector)
        while (width := self._widths[vector]) > 1:
            halves = (self.shuffle(vector, vector, range(at, at + width // 2)) for at in (0, width // 2))
            vector = self.emit(Ops.ADD, *halves)
        return self.split(vector)[0]

    def bf16_dot(self, total: UOp, left: UOp, right: UOp) -> UOp:
        return self._on_words(_PAIR_DOTS[self._widths[self.value(total)]], "float", (total, left, right), 2, "bfloat")

    def int8_dot(self, total: UOp, left: UOp, right: UOp) -> UOp:
        intrinsic = _QUAD_DOTS[self._widths[self.value(total)]]
        parts = (1, "i32") if intrinsic.startswith("x86") and _has_older_signatures() else (4, "i8")
        return self._on_words(intrinsic, "i32", (total, left, right), *parts)

    def int16_dot(self, total: UOp, left: UOp, right: UOp) -> UOp:
        """In the form that LLVM matches to x86's `pmaddwd`."""
        width = self._widths[self.value(total)]
        halves, wide, words = f"<{2 * width} x i16>", f"<{2 * width} x i32>", f"<{width} x i32>"
        seen = [self._result(f"bitcast <{width} x float> {{0}} to {halves}", [each], 0) for each in (left, right)]
        factors = [self._result(f"sext {halves} {{0}} to {wide}", [each], 0) for each in seen]
        products = self._result(f"mul {wide} {{0}}, {{1}}", factors, 0)
        picks = (_constants("i32", range(first, 2 * width, 2)) for first in (0, 1))
        terms = [self._result(f"shufflevector {wide} {{0}}, {wide} poison, {each}", [products], 0) for each in picks]
        sums = self._result(f"add {words} {{0}}, {{1}}", terms, width, dtypes.int32)
        return self.value((sums + total.bitcast(dtypes.int32)).bitcast(dtypes.float32))

    def _on_words(self, intrinsic: str, summed: str, vectors: Sequence[UOp], together: int, part: str) -> UOp:
        width = self._widths[self.value(vectors[0])]
        floats, kinds = f"<{width} x float>", (f"<{width} x {summed}>", *[f"<{width * together} x {part}>"] * 2)
        seen = [self._result(f"bitcast {floats} {{0}} to {kind}", [each], 0) for each, kind in zip(vectors, kinds)]
        operands = ", ".join(f"{kind} {{{at}}}" for at, kind in enumerate(kinds))
        total = self._result(f"call {kinds[0]} @llvm.{intrinsic}({operands})", seen, 0)
        return self._result(f"bitcast {kinds[0]} {{0}} to {floats}", [total], width)

    def _result(self, text: str, sources: Sequence[UOp], width: int, dtype: DType = dtypes.float32) -> UOp:
        result = super().emit(Ops.CUSTOM, *map(self.value, sources), arg="  {result} = " + text, dtype=dtype)
        if width:
            self._widths[result] = width
        return result
