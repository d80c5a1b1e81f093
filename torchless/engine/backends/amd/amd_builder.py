"""Kernels for AMD's GPUs: as LLVM IR for llvmlite, or as HIP for ROCm's compiler."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import ClassVar

from tinygrad import UOp, dtypes
from tinygrad.dtype import DType
from tinygrad.renderer import Renderer
from tinygrad.renderer.llvmir import ldt
from tinygrad.uop.ops import Ops

from torchless.engine.backends.amd.amdgpu_compiler import BYTE_TYPES, ByteInstruction
from torchless.engine.codegen.builder import Blueprint, Index
from torchless.engine.codegen.gpu_builder import WARP, GpuBuilder, UnrollingBuilder
from torchless.engine.codegen.lowering import InstructionsWithExp2
from torchless.engine.codegen.source_edits import replaced


class HipBuilder(UnrollingBuilder):
    native_half, _instructions = True, InstructionsWithExp2
    atomic_adds: ClassVar = dict.fromkeys(
        (dtypes.float32, dtypes.float64, dtypes.int32, dtypes.int64),
        "__hip_atomic_fetch_add({}, {}, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);",
    )


class _AmdInstructions(InstructionsWithExp2):
    def _is_native(self, op: Ops, dtype: DType) -> bool:
        return dtype != dtypes.float64 and super()._is_native(op, dtype)


class AmdLlvmBuilder(GpuBuilder):
    native_half, _instructions = True, _AmdInstructions
    atomic_adds: ClassVar = {
        dtype: f'  atomicrmw {"f" * dtypes.is_float(dtype)}add ptr {{}}, {ldt(dtype)} {{}} syncscope("agent") monotonic'
        for dtype in HipBuilder.atomic_adds
    }

    def __init__(self, renderer: Renderer, index_dtype: DType) -> None:
        super().__init__(renderer, index_dtype)
        self._unroll_hints: dict[int, str] = {}

    @contextlib.contextmanager
    def unrolled(self, count: Index, hint: str = '!"llvm.loop.unroll.full"') -> Iterator[UOp]:
        with self.loop(count) as counter:
            self._unroll_hints[counter.arg[0]] = hint
            yield counter

    def rolled(self, count: int) -> contextlib.AbstractContextManager[UOp]:
        return self.unrolled(count, '!"llvm.loop.unroll.disable"')

    def plain_loop(self, count: Index) -> contextlib.AbstractContextManager[UOp]:
        return self.unrolled(count, '!"llvm.loop.unroll.count", i32 4')

    def wmma(
        self, sizes: tuple[int, int, int], threads: int, names: Sequence[str], *fragments: Sequence[UOp]
    ) -> list[UOp]:
        def words(values: Sequence[UOp]) -> list[UOp]:  # which is how LLVM takes bytes
            bits = [value.bitcast(dtypes.uint8).cast(dtypes.uint32) << at % 4 * 8 for at, value in enumerate(values)]
            return [bits[at] | bits[at + 1] | bits[at + 2] | bits[at + 3] for at in range(0, len(bits), 4)]

        if names[0] not in BYTE_TYPES:
            return super().wmma(sizes, threads, names, *fragments)
        a, b = map(words, fragments[:2])
        if len(a) > 2:  # RDNA 3's int8, which tinygrad renders
            return super().wmma(sizes, threads, names, a, b, fragments[2])
        return self._wmma(ByteInstruction(threads, *names), a, b, fragments[2])

    def finish(self, name: str) -> Blueprint:
        blueprint = super().finish(name)
        if self._resident_blocks > 1:  # only RDNA's tiles ask, whose compute unit has two SIMDs
            waves, after = self._resident_blocks * self._threads // (2 * WARP), '"amdgpu-flat-work-group-size"'
            blueprint.source = replaced(after, f'"amdgpu-waves-per-eu"="{waves}" {after}', blueprint.source)
        for node, (loop, hint) in enumerate(self._unroll_hints.items()):
            back_edge = f"loop_footer_{loop}:\n  br label %loop_latch_{loop}"
            blueprint.source = replaced(back_edge, f"{back_edge}, !llvm.loop !{node}", blueprint.source)
            blueprint.source += f"\n!{node} = distinct !{{!{node}, !{{{hint}}}}}"
        return blueprint
