"""The CPU compiler: tinygrad's LLVM renderer with IEEE semantics, llvmlite behind it, and a loader."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import mmap
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tinygrad import UOp, dtypes
from tinygrad.device import Compiler, TinyELF
from tinygrad.dtype import AddrSpace, DType
from tinygrad.helpers import Target
from tinygrad.renderer.llvmir import LLVMRenderer, base_rewrite, ldt, lop
from tinygrad.uop.ops import Ops, PatternMatcher, UPat

from torchless.engine.codegen.llvm_threads import emit_object, run_passes
from torchless.engine.environment import using_tinygrad
from torchless.engine.tinygrad_compat import WrappingLlvmRenderer

# This process's architecture. On Windows `platform.machine()` is the computer's, which may be emulating x64 on Arm.
_MACHINE = sysconfig.get_platform().removeprefix("win-") if sys.platform == "win32" else os.uname().machine
IS_X86 = _MACHINE in ("x86_64", "amd64")
ABI = "win64cc " if sys.platform == "win32" else ""
ATTRIBUTES = 'nounwind "no-builtins" "no-trapping-math"="true" "probe-stack"="inline-asm" "prefer-vector-width"="512"'
"""Windows grows a stack only if its pages are touched in order, and elsewhere that keeps a frame off its neighbour.

For Intel's CPUs, LLVM would fill only half of an AVX-512 register.
"""
_WITHHELD = {"avx2": ("avx512", "avx10", "amx"), "default": ("avx", "amx", "fma", "f16c")}.get(
    os.environ.get("ATEN_CPU_CAPABILITY", ""), ()
)
"""How the names begin of the instruction sets that PyTorch's switch rules out."""
_PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE = 43
REORDERABLE = "reorderable"  # the `arg` of an addition or product that may be regrouped, so that a fold vectorises

Entry = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)
"""Every kernel is `void (arguments, first item, end item)`, its arguments being cells of 8 bytes."""

FLOAT_INSTRUCTIONS = {
    Ops.ADD: "fadd",
    Ops.MUL: "fmul",
    Ops.FDIV: "fdiv",
    Ops.CMPLT: "fcmp olt",
    Ops.CMPNE: "fcmp une",
    Ops.CMPEQ: "fcmp oeq",
}
_COMMON = frozenset({Ops.INDEX, Ops.LOAD, Ops.STORE, Ops.BITCAST, Ops.WHERE})
_INTEGER_OPS = frozenset({Ops.ADD, Ops.MUL, Ops.CMPLT})
INTRINSICS = {Ops.SQRT: "sqrt", Ops.MULACC: "fmuladd", Ops.MAX: "maximum"}


def _float_instruction(ctx: dict[UOp, str], x: UOp) -> str:
    flags = " reassoc nsz contract" if x.arg == REORDERABLE else ""
    return f"  {ctx[x]} = {FLOAT_INSTRUCTIONS[x.op]}{flags} {ldt(x.src[0].dtype)} {ctx[x.src[0]]}, {ctx[x.src[1]]}"


def _negation(ctx: dict[UOp, Any], x: UOp) -> str | None:
    """Unoptimised, a product with -1 would keep a NaN's sign."""
    return f"  {ctx[x]} = fneg {ldt(x.dtype)} {ctx[x.src[0]]}" if ctx[x.src[1]] == -1 else None


def _intrinsic(ctx: dict[UOp, str], x: UOp) -> str:
    operands = ", ".join(f"{ldt(x.dtype)} {ctx[source]}" for source in x.src)
    return f"  {ctx[x]} = call {ldt(x.dtype)} @llvm.{INTRINSICS[x.op]}.f{x.dtype.bitsize}({operands})"


def _wrapping_add(ctx: dict[UOp, str], x: UOp) -> str:
    return f"  {ctx[x]} = add {ldt(x.dtype)} {ctx[x.src[0]]}, {ctx[x.src[1]]}"


def _verbatim(ctx: dict[UOp, str], x: UOp) -> str:
    return str(x.arg.format(*[ctx[source] for source in x.src], result=ctx[x]))


def _address_of_words(ctx: dict[UOp, str], x: UOp) -> str:
    """The index counts the buffer's own values."""
    buffer, index, _ = x.src
    operands = f"{ldt(buffer.dtype)}, ptr {ctx[buffer]}, {ldt(index.dtype)} {ctx[index]}"
    return f"  {ctx[x]} = getelementptr inbounds {operands}"


IEEE_FLOATS = PatternMatcher(
    [(UPat(tuple(FLOAT_INSTRUCTIONS), src=UPat(dtype=dtypes.floats), name="x"), _float_instruction)]
)
GPU_RULES = IEEE_FLOATS + PatternMatcher(
    [(UPat(Ops.CUSTOM, name="x"), _verbatim), (UPat(Ops.SHRINK, name="x"), _address_of_words)]
)


# LLVM puts a single half into a register that is in use, and then a loop that sums there waits for each conversion.
_WIDENED_HALF = re.compile(r"%([\w.]+) = fpext half (%[\w.]+) to float")
_WIDENED_AMONG_ZEROS = r"""%bits.\1 = bitcast half \2 to i16
  %word.\1 = zext i16 %bits.\1 to i32
  %words.\1 = insertelement <2 x i32> zeroinitializer, i32 %word.\1, i32 0
  %halves.\1 = bitcast <2 x i32> %words.\1 to <4 x half>
  %floats.\1 = fpext <4 x half> %halves.\1 to <4 x float>
  %\1 = extractelement <4 x float> %floats.\1, i32 0"""

_MASKED_ACCESS = re.compile(r"(?m)^.*call .*@llvm\.masked\.(?:load|store)\..*?\bptr [^%@,\n]*(%[\w.]+).*$")


def _with_prefetch(access: re.Match[str]) -> str:
    """AMD's CPUs do not fetch ahead of masked loads and stores, which then take three times as long."""
    ahead = f"%ahead.{access.start()}"
    return f"""{access[0]}
  {ahead} = getelementptr i8, ptr {access[1]}, i64 512
  call void @llvm.prefetch.p0(ptr {ahead}, i32 0, i32 3, i32 1)"""


def _with_peepholes(optimised: str) -> str:
    """Only speed depends on a match in LLVM's output, so a test checks that each still finds one."""
    return _MASKED_ACCESS.sub(_with_prefetch, _WIDENED_HALF.sub(_WIDENED_AMONG_ZEROS, optimised))


def _parsed(source: str, machine: Any) -> Any:
    """`fmuladd` leaves it to LLVM whether to round once or twice, and the optimiser may choose either."""
    import llvmlite.binding as llvm  # slow to load, and not needed when every kernel is cached

    source = source.replace("@llvm.fmuladd.", "@llvm.fma.") if has_fma() else source
    return llvm.parse_assembly(f"{_target_lines(machine)}\n{source}", llvm.create_context())


@functools.cache
def _target_lines(machine: Any) -> str:
    return f'target triple = "{machine.triple}"\ntarget datalayout = "{machine.target_data}"'


_idle_machines: dict[int, list[Any]] = {0: [], 2: []}


@contextlib.contextmanager
def _borrowed_machine(level: int) -> Iterator[Any]:
    """A target machine serves one thread at a time."""
    try:
        machine = _idle_machines[level].pop()
    except IndexError:
        machine = _target_machine(level)
    yield machine
    _idle_machines[level].append(machine)


def compile_unoptimised(source: str) -> bytes:
    import llvmlite.binding as llvm

    with _borrowed_machine(0) as machine, _parsed(source, machine) as module:
        passes = llvm.create_new_module_pass_manager()
        passes.add_always_inliner_pass()
        passes.add_sroa_pass()
        passes.add_dead_code_elimination_pass()
        run_passes(passes, module, llvm.create_pass_builder(machine, _pipeline_options(0)))
        return emit_object(machine, module)


@functools.cache
def _pipeline_options(level: int) -> Any:
    import llvmlite.binding as llvm

    options = llvm.create_pipeline_tuning_options(speed_level=level)
    options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = True
    options.loop_unrolling = False
    keep_forever(options)
    return options


class LlvmliteCompiler(Compiler):
    def compile(self, src: str) -> bytes:
        import llvmlite.binding as llvm

        with _borrowed_machine(2) as machine, _parsed(src, machine) as module:
            builder = llvm.create_pass_builder(machine, _pipeline_options(2))
            run_passes(builder.getModulePassManager(), module, builder)
            if not (IS_X86 and ("fpext half" in src or "predicate.enable" in src or "llvm.masked" in src)):
                return emit_object(machine, module)
            with _parsed(_with_peepholes(str(module)), machine) as edited:
                return emit_object(machine, edited)


class CpuRenderer(WrappingLlvmRenderer):
    has_local = has_shared = supports_float4 = False
    global_max = None
    code_for_op = LLVMRenderer.code_for_op | dict.fromkeys([Ops.SQRT, Ops.TRUNC], lambda: None)
    compiler = LlvmliteCompiler()
    string_rewrite = (
        PatternMatcher([(UPat(Ops.MUL, dtypes.floats, name="x"), _negation)])
        + IEEE_FLOATS
        + PatternMatcher(
            [
                (UPat(tuple(INTRINSICS), dtypes.floats, name="x"), _intrinsic),
                (UPat(Ops.ADD, dtypes.sints, name="x"), _wrapping_add),
                (UPat(Ops.CUSTOM, name="x"), _verbatim),
            ]
        )
        + base_rewrite
    )

    def __init__(self, target: Target = Target("CPU", "LLVMLITE")) -> None:
        super().__init__(target)

    def supported_dtypes(self) -> set[DType]:
        return super().supported_dtypes() - set(dtypes.fp8s) - (set() if converts_half() else {dtypes.half})

    def wrap(self, parameters: list[tuple[str, UOp]], body: list[str]) -> str:
        """Wrap the body in an `Entry`. Parameters named first and end are the entry's own; the rest are cells."""
        declared, passed = [], []
        loads: list[str] = []
        for register, parameter in parameters:
            is_buffer = parameter.addrspace is AddrSpace.GLOBAL
            kind = "ptr" if is_buffer else ldt(parameter.dtype)
            declared.append(f"{kind}{' noalias' if is_buffer else ''} {register}")
            if parameter.arg.name in ("first", "end"):
                passed.append(f"i64 %{parameter.arg.name}")
                continue
            passed.append(f"{kind} {register}")
            loads.append(f"  {register}.cell = getelementptr i64, ptr %cells, i64 {len(loads) // 2}")
            loads.append(f"  {register} = load {kind}, ptr {register}.cell, align 1")
        return "\n".join(
            [
                f"define {ABI}void @kernel(ptr %cells, i64 %first, i64 %end) {ATTRIBUTES} {{",
                *loads,
                f"  call void @body({', '.join(passed)})\n  ret void\n}}",
                f"define internal void @body({', '.join(declared)}) alwaysinline {ATTRIBUTES} {{",
                *(line + ", align 64" if " = alloca " in line and "align" not in line else line for line in body),
                "  ret void\n}",
            ]
        )


_type = functools.cache(ldt)


class _ScalarRules:
    """`CpuRenderer`'s rules, with a short way for the commonest instructions, whose operands are single values."""

    @staticmethod
    def rewrite(x: UOp, ctx: dict[UOp, str]) -> Any:
        op, sources = x.op, x.src
        if op is Ops.CUSTOM:
            return _verbatim(ctx, x)
        if op in _INTEGER_OPS and (kind := sources[0].dtype) is dtypes.int64:
            name = "add" if op is Ops.ADD else lop[kind][op]
            return f"  {ctx[x]} = {name} i64 {ctx[sources[0]]}, {ctx[sources[1]]}"
        if op not in _COMMON:
            return CpuRenderer.string_rewrite.rewrite(x, ctx=ctx)
        typed = [f"{_type(source.dtype)} {ctx[source]}" for source in sources]
        if op is Ops.INDEX:
            return f"  {ctx[x]} = getelementptr inbounds {_type(x.dtype)}, ptr {ctx[sources[0]]}, {typed[1]}"
        if op is Ops.LOAD:
            return f"  {ctx[x]} = load {_type(x.dtype)}, ptr {ctx[sources[0]]}"
        if op is Ops.STORE:
            return f"  store {typed[1]}, ptr {ctx[sources[0]]}"
        if op is Ops.BITCAST:
            return f"  {ctx[x]} = bitcast {typed[0]} to {_type(x.dtype)}"
        return f"  {ctx[x]} = select {', '.join(typed)}"


class FloatIntrinsicsRenderer(CpuRenderer):
    """For our own lowering, which asks for fused multiply-adds and maxima of floats alone."""

    code_for_op = CpuRenderer.code_for_op | dict.fromkeys(INTRINSICS, lambda: None)
    string_rewrite: Any = _ScalarRules


def _require_recent_llvmlite() -> None:
    """numba pins llvmlite, and an installer that meets that pin later goes below our own requirement."""
    from llvmlite import __version__

    if (found := re.match(r"0\.(\d+)", __version__)) and int(found[1]) < 45:
        raise RuntimeError(
            f"torchless needs llvmlite 0.45 or later, and {__version__} is installed. An older numba holds it back: "
            "run `pip install 'numba>=0.62'`, or without numba `pip install --upgrade llvmlite`."
        )


def _target_machine(level: int) -> Any:
    import llvmlite.binding as llvm

    _require_recent_llvmlite()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    found = llvm.get_host_cpu_features()
    # Turning a set off turns off those that build on it. Apple and Windows reserve x18 on Arm.
    changes = [f"-{name}" for name in found if name.startswith(_WITHHELD)] if IS_X86 else ["+reserve-x18"]
    if not IS_X86:  # LLVM infers these from the CPU's name, which it may not know
        changes += ["+bf16"] * multiplies_bfloat16() + ["+dotprod"] * multiplies_bytes()
    features = ",".join([found.flatten(), *changes])
    target = llvm.Target.from_triple(f"{'x86_64' if IS_X86 else 'aarch64'}-none-unknown-elf")
    return target.create_target_machine(llvm.get_host_cpu_name(), features, level, reloc="pic", codemodel="small")


@functools.cache
def cpu_features() -> frozenset[str]:
    """The instruction sets that kernels may use, and on Linux the CPU's model."""
    return frozenset(name for name in _host_features() if not name.startswith(_WITHHELD))


def _host_features() -> frozenset[str]:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            first_core = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
            wanted = ("flags", "Features", "model", "cpu family", "CPU part")
            return frozenset(word for line in first_core if line.startswith(wanted) for word in line.split())
    import llvmlite.binding as llvm

    features = {**llvm.get_host_cpu_features(), llvm.get_host_cpu_name(): True}
    # LLVM reports this one on neither system. Every Mac with an Arm CPU has it.
    if not IS_X86 and sys.platform == "darwin":
        features["dotprod"] = True
    elif not IS_X86 and sys.platform == "win32":
        features["dotprod"] = ctypes.windll.kernel32.IsProcessorFeaturePresent(_PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE)
    return frozenset(name for name, on in features.items() if on)


def vector_lanes() -> int:
    """How many float32 values fill a vector register."""
    return 16 if "avx512f" in cpu_features() else 8 if "avx" in cpu_features() else 4


def multiplies_bfloat16() -> bool:
    """Apple's CPUs are left out, whose matrix unit is the faster."""
    names = ("avx512_bf16", "avx512bf16") if IS_X86 else ("bf16",) * (sys.platform != "darwin")  # Linux's and LLVM's
    return not cpu_features().isdisjoint(names)


def multiplies_bytes() -> bool:
    names = {16: ("avx512_vnni", "avx512vnni"), 8: ("avx_vnni", "avxvnni")} if IS_X86 else {4: ("asimddp", "dotprod")}
    return not cpu_features().isdisjoint(names.get(vector_lanes(), ()))


def has_fma() -> bool:
    return not IS_X86 or "fma" in cpu_features()


def converts_half() -> bool:
    return not IS_X86 or "f16c" in cpu_features()


@functools.cache
def target_identity() -> str:
    import llvmlite

    features = hashlib.sha256(" ".join(sorted(cpu_features())).encode()).hexdigest()
    return f"llvmlite {llvmlite.__version__} {sys.platform} {_MACHINE} {features}"


@functools.cache
def loader() -> Callable[[bytes], tuple[int, object]]:
    """Gives the code's address and its owner. Importing it reads tinygrad's settings, but then any thread may load."""
    with using_tinygrad():
        if not (IS_X86 and sys.platform == "linux"):
            from tinygrad.runtime.ops_cpu import CPUProgram

            device: Any = None
            return lambda binary: ((own := CPUProgram(device, TinyELF(binary, "kernel", Target("CPU"), ()))).addr, own)
        # Here nothing but a mapping is needed, and tinygrad's runtime would take 70 ms to import.
        from tinygrad.runtime.support.c import DLL
        from tinygrad.runtime.support.elf import jit_loader

        libraries: list[ctypes.CDLL] = [DLL("m", "m"), DLL("rt", "gcc_s")]

    def mapped(binary: bytes) -> tuple[int, object]:
        memory = mmap.mmap(-1, len(binary), mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        memory.write(jit_loader(binary, address, libraries))
        return address, memory

    return mapped


def load(binary: bytes) -> int:
    """Make compiled code executable for the rest of the process, and return the address of its first function."""
    address, owner = loader()(binary)
    keep_forever(owner)
    return int(address)


def keep_forever(owner: object) -> None:
    """Outlive the interpreter's shutdown, during which a pool thread may still be in native code."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
