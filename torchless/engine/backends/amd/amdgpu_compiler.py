"""Compiles for AMD's GPUs with llvmlite, whose LLVM has the AMDGPU target. ROCm is not needed."""

from __future__ import annotations

import functools
import re
from typing import Any, NamedTuple

from tinygrad.codegen.opt import tc
from tinygrad.device import CompileError, Compiler
from tinygrad.helpers import Target
from tinygrad.renderer import Renderer
from tinygrad.renderer.cstyle import HIPRenderer
from tinygrad.renderer.llvmir import AMDLLVMRenderer, render_wmma_amd
from tinygrad.runtime.support.elf import elf_loader
from tinygrad.uop.ops import Ops, PatternMatcher, UOp, UPat

from torchless.engine.codegen.source_edits import substituted

UNOPTIMISED = "\n; unoptimised"
"""Ends a source that gets level 1. At 0 a kernel would expect preloaded registers that tinygrad does not set."""
BYTE_TYPES = {"int8": "i8", "float8_e4m3fn": "fp8", "float8_e4m3fnuz": "fp8"}
BYTE_TYPES |= {"float8_e5m2": "bf8", "float8_e5m2fnuz": "bf8"}
_TRIPLE = "amdgcn-amd-amdhsa"
_ALLOCA = re.compile(r"(?m)^  (%\w+) = alloca (.*)$")
_PRIVATE_ALLOCA = r"  \1.private = alloca \2, addrspace(5)\n  \1 = addrspacecast ptr addrspace(5) \1.private to ptr"
_MATRIX_INSTRUCTION = re.compile(r"(?m)^.* = call .*@llvm\.amdgcn\.(wmma|mfma)\..*$")
_OCCUPANCY = re.compile(r'"amdgpu-waves-per-eu"="\d+" ')
_THEN_BARRIER = r"\g<0>\n  call void @llvm.amdgcn.sched.barrier(i32 0)"
_ELF_MACH = 48  # the offset of `e_flags`, whose low byte is EF_AMDGPU_MACH


@functools.cache
def _target_machine(arch: str, level: int) -> Any:
    import llvmlite
    import llvmlite.binding as llvm  # slow to load, and not needed when every kernel is cached

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # tinygrad's runtime sets the registers for CU mode, and applies position-independent relocations only.
    machine = llvm.Target.from_triple(_TRIPLE).create_target_machine(arch, "+cumode", level, "pic", "small")
    # LLVM would only warn of a processor that it does not know, and generate code for another.
    if not machine.emit_object(llvm.parse_assembly(f'target triple = "{_TRIPLE}"'))[_ELF_MACH]:
        raise CompileError(f"llvmlite {llvmlite.__version__} does not know {arch}; try `pip install -U llvmlite`")
    return machine


def scratch_bytes(binary: bytes) -> int:
    """Of each thread's memory beyond its registers: the kernel descriptor's `private_segment_fixed_size`."""
    descriptor = next(section for section in elf_loader(binary)[1] if section.name == ".rodata").content
    return int.from_bytes(descriptor[4:8], "little")


class AmdgpuCompiler(Compiler):
    def __init__(self, arch: str) -> None:
        super().__init__()
        self.arch = arch

    def compile(self, src: str) -> bytes:
        return self.least_spilling(src)[1]

    def least_spilling(self, source: str) -> tuple[str, bytes]:
        """A tile that spills gives up its occupancy, and then the loads that LLVM starts before earlier products."""
        roomy, binaries = _OCCUPANCY.sub("", source), {}
        for attempt in dict.fromkeys((source, roomy, _MATRIX_INSTRUCTION.sub(_THEN_BARRIER, roomy))):
            machine, module = self.lower(attempt)
            binaries[attempt] = bytes(machine.emit_object(module))
            if not scratch_bytes(binaries[attempt]):
                break
        return min(binaries.items(), key=lambda found: scratch_bytes(found[1]))

    def lower(self, source: str) -> tuple[Any, Any]:
        """The target machine, and the module as it is after optimisation."""
        import llvmlite.binding as llvm

        level = 1 if source.endswith(UNOPTIMISED) else 2
        machine = _target_machine(self.arch, level)
        # tinygrad leaves arrays in the generic address space. One that stays out of registers would abort LLVM there.
        header = f'target triple = "{_TRIPLE}"\ntarget datalayout = "{machine.target_data}"\n'
        source = substituted(_ALLOCA, _PRIVATE_ALLOCA, source, source.count(" alloca "))
        try:
            module = llvm.parse_assembly(header + source)
            module.verify()
        except RuntimeError as error:
            raise CompileError(str(error)) from None
        passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=level))
        passes.getModulePassManager().run(module, passes)
        return machine, module


class ByteInstruction(NamedTuple):
    """The argument of a WMMA of int8 or float8 on RDNA 4 or CDNA. Each operand is two words."""

    threads: int
    a: str
    b: str

    def render(self, result: str, a: str, b: str, c: str) -> str:
        is_int, kinds = self.a == "int8", f"{BYTE_TYPES[self.a]}.{BYTE_TYPES[self.b]}"
        (suffix, scalar), operand = ("i32", "i32") if is_int else ("f32", "float"), "<2 x i32>"
        if self.threads == 64:
            casts = [f"  {result}.{at} = bitcast {operand} {value} to i64\n" for at, value in enumerate((a, b))]
            name, sums = f"mfma.{suffix}.16x16x32.{'i8' if is_int else kinds}", f"<4 x {scalar}>"
            arguments = f"i64 {result}.0, i64 {result}.1, {sums} {c}, i32 0, i32 0, i32 0"
        else:
            casts, signed, sums = [], "i1 true, " * is_int, f"<8 x {scalar}>"
            name = f"wmma.{suffix}.16x16x16.{'iu8' if is_int else kinds}.v8{suffix}.v2i32"
            arguments = f"{signed}{operand} {a}, {signed}{operand} {b}, {sums} {c}" + ", i1 false" * is_int  # no clamp
        return f"{''.join(casts)}  {result} = call {sums} @llvm.amdgcn.{name}({arguments})"


def _render_wmma(names: Any, wmma: UOp, is_cdna: bool, is_rdna4: bool) -> str:
    if isinstance(wmma.arg, ByteInstruction):
        return wmma.arg.render(names[wmma], *(names[source] for source in wmma.src))
    return render_wmma_amd(names, wmma, is_cdna, is_rdna4)


class AmdLlvmliteRenderer(AMDLLVMRenderer):
    def __init__(self, target: Target) -> None:
        Renderer.__init__(self, target)  # the base class's constructor needs a system LLVM
        arch = target.arch
        self.compiler = AmdgpuCompiler(arch)
        self.tensor_cores, self.is_cdna = tc.get_amd(arch), HIPRenderer.is_cdna(arch)
        flags = self.is_cdna, self.is_rdna4(arch)  # as a default, since a rule cannot be a closure
        matrix_rule = UPat(Ops.WMMA, name="x"), lambda ctx, x, flags=flags: _render_wmma(ctx, x, *flags)
        self.string_rewrite += PatternMatcher([matrix_rule])
        if self.is_cdna:
            self.extra_matcher += tc.pm_validate_wmma_cdna
        else:
            self.extra_matcher += tc.pm_validate_wmma_rdna4 if self.is_rdna4(arch) else tc.pm_validate_wmma_rdna3
