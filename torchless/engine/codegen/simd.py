"""Explicit vectors of float32 on the CPU, for the few kernels that LLVM cannot vectorise by itself.

To tinygrad a vector is one float32, so mappings add, multiply, compare and select vectors as they do single values.
Their bits are vectors of int32.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tinygrad import UOp, dtypes
from tinygrad.dtype import DType
from tinygrad.renderer import Renderer
from tinygrad.renderer.llvmir import ldt
from tinygrad.uop.ops import Ops

from torchless.engine.codegen import lookups
from torchless.engine.codegen.lowering import Instructions

_TEXT = {
    Ops.ADD: "fadd {type} {{0}}, {{1}}",
    Ops.MUL: "fmul {type} {{0}}, {{1}}",
    Ops.MULACC: "call {type} @llvm.fmuladd.v{width}f32({type} {{0}}, {type} {{1}}, {type} {{2}})",
    Ops.CMPLT: "fcmp olt {type} {{0}}, {{1}}",
    Ops.CMPNE: "fcmp une {type} {{0}}, {{1}}",
    Ops.WHERE: "select <{width} x i1> {{0}}, {type} {{1}}, {type} {{2}}",
    Ops.BITCAST: "bitcast {type} {{0}} to <{width} x i32>",
}
_INTEGER_TEXT = {
    Ops.ADD: "add {type} {{0}}, {{1}}",
    Ops.AND: "and {type} {{0}}, {{1}}",
    Ops.SHL: "shl {type} {{0}}, {{1}}",
    Ops.OR: "or {type} {{0}}, {{1}}",
    Ops.SHL: "shl {type} {{0}}, {{1}}",
    Ops.SHR: "ashr {type} {{0}}, {{1}}",
    Ops.CMPLT: "icmp slt {type} {{0}}, {{1}}",
    Ops.CMPNE: "icmp ne {type} {{0}}, {{1}}",
    Ops.WHERE: _TEXT[Ops.WHERE],
    Ops.BITCAST: "bitcast {type} {{0}} to <{width} x float>",
}
# By the lanes of a vector. Only Arm has such instructions and no more than four.
_PAIR_DOTS = {16: "x86.avx512bf16.dpbf16ps.512", 4: "aarch64.neon.bfdot.v4f32.v8bf16"}
_QUAD_DOTS = {16: "x86.avx512.vpdpbusd.512", 8: "x86.avx512.vpdpbusd.256", 4: "aarch64.neon.sdot.v4i32.v16i8"}


def _constants(kind: str, numbers: Sequence[int]) -> str:
    return f"<{len(numbers)} x {kind}> <{', '.join(f'{kind} {number}' for number in numbers)}>"


def _has_older_signatures() -> bool:
    """LLVM 22 changed the operands of masked loads and of x86's dot products of bytes."""
    from llvmlite.binding import llvm_version_info

    return bool(llvm_version_info < (22,))


def _aligned_address() -> str:
    return "{0}, i32 4" if _has_older_signatures() else "align 4 {0}"


class VectorInstructions(Instructions):
    def __init__(self, renderer: Renderer, index_dtype: DType) -> None:
        super().__init__(renderer, index_dtype)
        self._widths: dict[UOp, int] = {}

    def emit(self, op: Ops, *sources: UOp, arg: Any = None, dtype: DType | None = None) -> UOp:
        width = max((self._widths.get(source, 0) for source in sources), default=0)
        if not width:
            return super().emit(op, *sources, arg=arg, dtype=dtype)
        element = sources[-1].dtype
        kind = f"<{width} x {ldt(element)}>"
        if op is Ops.STORE:
            text = f"  store {kind} {{1}}, ptr {{0}}, align 4"
            return super().emit(Ops.CUSTOM, *sources, arg=text, dtype=dtypes.void)
        texts = _TEXT if element == dtypes.float32 else _INTEGER_TEXT
        if op not in texts:
            raise NotImplementedError(f"vectors of {element} have no {op}")
        operands = [source if source in self._widths else self._splat(source, width) for source in sources]
        result = {Ops.CMPLT: dtypes.bool, Ops.CMPNE: dtypes.bool, Ops.BITCAST: arg}.get(op, element)
        return self._result(texts[op].format(type=kind, width=width), operands, width, result)

    def _call(self, intrinsic: str, operands: int) -> str:
        return lookups.call()

    def load(self, address: UOp, width: int) -> UOp:
        return self._result(f"load <{width} x float>, ptr {{0}}, align {address.dtype.itemsize}", [address], width)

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
        kind = f"<{width} x {ldt(value.dtype)}>"
        one = self._result(f"insertelement {kind} poison, {ldt(value.dtype)} {{0}}, i32 0", [value], 0)
        text = f"shufflevector {kind} {{0}}, {kind} poison, <{width} x i32> zeroinitializer"
        return self._result(text, [one], width, value.dtype)

    def join(self, given: Sequence[UOp | float]) -> UOp:
        values = [self.value(each, dtypes.float32) for each in given]
        width, kind = len(values), f"<{len(values)} x float>"
        if len(set(values)) == 1:
            return self._splat(values[0], width)
        vector = self._result(f"insertelement {kind} poison, float {{0}}, i32 0", values[:1], width)
        for lane, value in enumerate(values[1:], 1):
            vector = self._result(f"insertelement {kind} {{0}}, float {{1}}, i32 {lane}", [vector, value], width)
        return vector

    def split(self, vector: UOp) -> list[UOp]:
        width = self._widths[vector := self.value(vector)]
        return [self._result(f"extractelement <{width} x float> {{0}}, i32 {at}", [vector], 0) for at in range(width)]

    def shuffle(self, left: UOp, right: UOp, picks: Sequence[int]) -> UOp:
        kind = f"<{self._widths[self.value(left)]} x float>"
        text = f"shufflevector {kind} {{0}}, {kind} {{1}}, {_constants('i32', picks)}"
        return self._result(text, [left, right], len(picks))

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
