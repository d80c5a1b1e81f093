"""Builds kernels for the CPU, with its vectors, its matrix unit and BLAS."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence

from tinygrad import UOp, dtypes
from tinygrad.dtype import DType
from tinygrad.renderer.llvmir import ldt
from tinygrad.uop.ops import Ops

from torchless.engine.backends.cpu import amx, heap_arrays
from torchless.engine.codegen import llvm
from torchless.engine.codegen.builder import Blueprint, Builder, Index, Memory
from torchless.engine.codegen.byte_vectors import ByteVectorInstructions
from torchless.engine.codegen.source_edits import substituted

# Negative positions among a kernel's sizes stand for addresses, which differ from one process to the next.
GEMMS, BLAS_TABLE, HEAP_ROUTINES = {"double": -1, "float": -2}, -3, (-5, -4)
_AS_STORED, _TRANSPOSED = 111, 112  # CBLAS's constants
_MARK = "  ; a {} loop ends"
_MARKED_BACK_EDGE = re.compile(_MARK.format(r"(\w+)") + r"\n.*\n.*\n  br label %loop_latch_\w+")

Matrix = tuple[Memory, Index, Index, Index]  # memory, position of the first value, row stride, column stride


def _in_one_step(count: int) -> str:
    width = min(count, llvm.vector_lanes())
    return f'!{{!"llvm.loop.vectorize.width", i32 {width}}}, !{{!"llvm.loop.interleave.count", i32 {count // width}}}'


def _with_loop_hints(source: str) -> str:
    """A short loop takes one vector at a time, and where there are mask registers its last one is partial."""
    single = '!{!"llvm.loop.interleave.count", i32 1}'
    masked = ', !{!"llvm.loop.vectorize.predicate.enable", i1 true}' * (llvm.vector_lanes() == 16)
    hints = {"short": single + masked, "plain": single + ', !{!"llvm.loop.vectorize.width", i32 1}'}
    nodes: list[str] = []

    def hinted(edge: re.Match[str]) -> str:
        hint = hints.get(edge[1]) or _in_one_step(int(edge[1]))
        nodes.append(f"!{len(nodes)} = distinct !{{!{len(nodes)}, {hint}}}")
        return f"{edge[0]}, !llvm.loop !{len(nodes) - 1}"

    return "\n".join([substituted(_MARKED_BACK_EDGE, hinted, source, source.count(" loop ends")), *nodes])


class CpuBuilder(Builder):
    """A launch covers a range of items, which the pool divides among its threads."""

    on_gpu = False
    _instructions = ByteVectorInstructions
    _code: ByteVectorInstructions

    def __init__(self, renderer: llvm.CpuRenderer) -> None:
        super().__init__(renderer, dtypes.int64)
        self.native_half, self.lanes, code = llvm.converts_half(), llvm.vector_lanes(), self._code
        self.join, self.split, self.shuffle, self.total = code.join, code.split, code.shuffle, code.total
        self.bf16_dot, self.int8_dot, self.int16_dot = code.bf16_dot, code.int8_dot, code.int16_dot
        self.lane_numbers, self.in_lane_quarters = code.lane_numbers, code.in_lane_quarters
        self._first, self._end = self._scalar(998, dtypes.int64, "first"), self._scalar(999, dtypes.int64, "end")

    def _carrier(self, letter: str) -> DType:
        return dtypes.int64 if letter == "q" else dtypes.float64

    def _parameters(self, sizes: list[UOp]) -> list[UOp]:
        return [*self._arguments, *sizes, self._first, self._end]

    def _accumulate(self, op: Ops, total: UOp, value: UOp) -> UOp:
        if op is Ops.MAX or not dtypes.is_float(total.dtype):
            return total.alu(op, value)
        return self._code.emit(op, total, value, arg=llvm.REORDERABLE)

    @contextlib.contextmanager
    def _each_item(self, count: UOp) -> Iterator[UOp]:
        with self.loop(self._end - self._first) as step:
            yield self.settle(self._first + step)

    def _statement(self, text: str, *operands: UOp) -> None:
        self._code.emit(Ops.CUSTOM, *operands, arg=text, dtype=dtypes.void)

    @contextlib.contextmanager
    def short_loop(self, count: Index, kind: str = "short") -> Iterator[UOp]:
        with self.loop(count) as step:
            yield step
            self._statement(_MARK.format(kind))

    def plain_loop(self, count: Index) -> contextlib.AbstractContextManager[UOp]:
        return self.short_loop(count, "plain")

    def vector_loop(self, count: int) -> contextlib.AbstractContextManager[UOp]:
        return self.short_loop(count, str(count))

    def prefetch(self, memory: Memory, position: Index, far: bool = False) -> None:
        text = f"  call void @llvm.prefetch.p0(ptr {{0}}, i32 0, i32 {2 if far else 3}, i32 1)"
        self._statement(text, memory.address(position))

    def vector(self, memory: Memory, position: Index, lanes: int = 0) -> UOp:
        return self._code.load(memory.address(position), lanes or self.lanes)

    def values(self, memory: Memory, position: Index, count: int) -> UOp:
        return self._code.load(memory.address(position), count, memory.dtype)

    def store_vector(self, memory: Memory, position: Index, vector: UOp) -> None:
        self._code.emit(Ops.STORE, memory.address(position), self.settle(vector))

    def some_lanes(self, memory: Memory, position: Index, stride: Index, first: UOp, end: UOp, rest: UOp) -> UOp:
        first, end = (self.settle(bound, dtypes.int64) for bound in (first, end))
        return self._code.load_some(memory.address(position), stride, first, end, self.settle(rest))

    @contextlib.contextmanager
    def tile_registers(self, wanted: bool) -> Iterator[None]:
        if wanted:
            words = self.scratch(dtypes.int32, len(amx.CONFIGURATION))
            for at, word in enumerate(amx.CONFIGURATION):
                words[at] = word
            self._statement(amx.CONFIGURE, words.address(0))
        yield
        if wanted:
            self._statement(amx.RELEASE)

    def clear_tile(self, register: int) -> None:
        self._statement(amx.CLEAR % register)

    def _rows(self, memory: Memory, position: Index, stride: Index) -> tuple[UOp, UOp]:
        return memory.address(position), self.settle(stride * memory.dtype.itemsize, dtypes.int64)

    def load_tile(self, register: int, memory: Memory, position: Index, stride: Index) -> None:
        self._statement(amx.LOAD % register, *self._rows(memory, position, stride))

    def store_tile(self, register: int, memory: Memory, position: Index, stride: Index) -> None:
        self._statement(amx.STORE % register, *self._rows(memory, position, stride))

    def multiply_tiles(self, total: int, left: int, right: int) -> None:
        self._statement(amx.MULTIPLY % (total, left, right))

    def finish(self, name: str) -> Blueprint:
        if any(each.max_numel() * each.dtype.itemsize > heap_arrays.LARGEST_ON_STACK for each in self._scratch):
            self._statement(heap_arrays.MARK, *map(self.size, HEAP_ROUTINES))
        blueprint = super().finish(name)
        blueprint.source = _with_loop_hints(heap_arrays.moved(blueprint.source))
        return blueprint

    def gemm(self, out: Matrix, left: Matrix, right: Matrix, sizes: Sequence[Index], keep: UOp | float = 0.0) -> None:
        dtype = out[0].dtype

        def number(value: UOp | float, kind: DType = dtypes.int64) -> tuple[str, UOp]:
            return ldt(kind), self.settle(value, kind)

        def by_rows(matrix: Matrix) -> bool:
            return isinstance(matrix[3], int) and matrix[3] == 1

        def place(matrix: Matrix) -> list[tuple[str, UOp]]:
            return [("ptr", matrix[0].address(matrix[1])), number(matrix[2] if by_rows(matrix) else matrix[3])]

        operands = [number(_AS_STORED if by_rows(matrix) else _TRANSPOSED, dtypes.int32) for matrix in (left, right)]
        operands += [*map(number, sizes), *place(left), *place(right), number(keep, dtype), *place(out)]
        listed = ", ".join(f"{kind} {{{position + 2}}}" for position, (kind, _) in enumerate(operands))
        text = f"""  {{result}} = inttoptr i64 {{0}} to ptr
  {{result}}.table = inttoptr i64 {{1}} to ptr
  call {llvm.ABI}void {{result}}(ptr {{result}}.table, {listed})"""
        self._statement(text, self.size(GEMMS[ldt(dtype)]), self.size(BLAS_TABLE), *(value for _, value in operands))
