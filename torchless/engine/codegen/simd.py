"""Explicit vectors of float32 on the CPU, for the few kernels that LLVM cannot vectorise by itself.

To tinygrad a vector is one float32, so mappings add and multiply vectors as they do single values.
"""

from collections.abc import Sequence
from typing import Any

from tinygrad import UOp, dtypes
from tinygrad.dtype import DType
from tinygrad.renderer import Renderer
from tinygrad.uop.ops import Ops

from torchless.engine.codegen.lowering import Instructions

_TEXT = {
    Ops.ADD: "fadd {type} {{0}}, {{1}}",
    Ops.MUL: "fmul {type} {{0}}, {{1}}",
    Ops.MULACC: "call {type} @llvm.fmuladd.v{width}f32({type} {{0}}, {type} {{1}}, {type} {{2}})",
}


class VectorInstructions(Instructions):
    def __init__(self, renderer: Renderer, index_dtype: DType) -> None:
        super().__init__(renderer, index_dtype)
        self._widths: dict[UOp, int] = {}

    def emit(self, op: Ops, *sources: UOp, arg: Any = None, dtype: DType | None = None) -> UOp:
        width = max((self._widths.get(source, 0) for source in sources), default=0)
        if not width:
            return super().emit(op, *sources, arg=arg, dtype=dtype)
        kind = f"<{width} x float>"
        if op is Ops.STORE:
            return super().emit(
                Ops.CUSTOM, *sources, arg=f"  store {kind} {{1}}, ptr {{0}}, align 4", dtype=dtypes.void
            )
        if op not in _TEXT:
            raise NotImplementedError(f"vectors can be added and multiplied, which {op} is not")
        operands = [source if source in self._widths else self.join([source] * width) for source in sources]
        return self._result(_TEXT[op].format(type=kind, width=width), operands, width)

    def load(self, address: UOp, width: int) -> UOp:
        return self._result(f"load <{width} x float>, ptr {{0}}, align 4", [address], width)

    def join(self, values: Sequence[UOp]) -> UOp:
        width, kind = len(values), f"<{len(values)} x float>"
        vector = self._result(f"insertelement {kind} poison, float {{0}}, i32 0", values[:1], width)
        if len(set(values)) == 1:
            return self._result(
                f"shufflevector {kind} {{0}}, {kind} poison, <{width} x i32> zeroinitializer", [vector], width
            )
        for lane, value in enumerate(values[1:], 1):
            vector = self._result(f"insertelement {kind} {{0}}, float {{1}}, i32 {lane}", [vector, value], width)
        return vector

    def split(self, vector: UOp) -> list[UOp]:
        width = self._widths[vector]
        return [
            self._result(f"extractelement <{width} x float> {{0}}, i32 {lane}", [vector], 0) for lane in range(width)
        ]

    def total(self, vector: UOp) -> UOp:
        width = self._widths[vector]
        text = f"call reassoc float @llvm.vector.reduce.fadd.v{width}f32(float -0.0, <{width} x float> {{0}})"
        return self._result(text, [vector], 0)

    def add_pairs(self, total: UOp, left: UOp, right: UOp) -> UOp:
        pairs = [self._result("bitcast <16 x float> {0} to <32 x bfloat>", [words], 0) for words in (left, right)]
        operands = "<16 x float> {0}, <32 x bfloat> {1}, <32 x bfloat> {2}"
        text = f"call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512({operands})"
        return self._result(text, [total, *pairs], 16)

    def _result(self, text: str, sources: Sequence[UOp], width: int) -> UOp:
        result = super().emit(Ops.CUSTOM, *sources, arg="  {result} = " + text, dtype=dtypes.float32)
        if width:
            self._widths[result] = width
        return result
