"""Kernels for NVIDIA's GPUs: the compiler, and the instructions that tinygrad's renderer does not offer one by one."""

import contextlib
import ctypes
import importlib.util
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tinygrad import UOp, dtypes
from tinygrad.device import Compiled
from tinygrad.dtype import DType
from tinygrad.renderer.cstyle import CUDARenderer
from tinygrad.runtime.autogen import nvrtc
from tinygrad.runtime.support import compiler_cuda
from tinygrad.uop.ops import Ops

from torchless.engine.backends.common.gpu_device import GpuDevice
from torchless.engine.codegen.builder import Blueprint, Index, Memory
from torchless.engine.codegen.gpu_builder import GpuBuilder
from torchless.errors import DeviceError

Place = tuple[Memory, Index]

_EXACT = "// Each operation is rounded.\n"
_INLINE = "__device__ __forceinline__"
# Stands in for cuda_fp16.h, which takes longer to compile than a kernel does.
_HALF = """struct half {
  unsigned short bits;
  half() = default;
  __device__ half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  __device__ operator float() const { float value; asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits)); return value; }
};"""
_SHARED = "(unsigned)__cvta_generic_to_shared"
_FUNCTIONS = {
    **{
        f"multiply_{kind}": f"""void multiply_{kind}(float* c, const unsigned* a, const unsigned* b) {{
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {{%0,%1,%2,%3}}, {{%4,%5,%6,%7}}, {{%8,%9}}, "
      "{{%0,%1,%2,%3}};" : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}}"""
        for kind in ("f16", "bf16")
    },
    **{
        f"pair_{kind}": f"""unsigned pair_{kind}(float low, float high) {{
  unsigned both;
  asm("cvt.rn.{kind}x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  return both;
}}"""
        for kind in ("f16", "bf16")
    },
    **{
        name: f"""void {name}(unsigned* to, const void* line) {{
  asm volatile("ldmatrix.sync.aligned.m8n8.x4{turn}.shared.b16 {{%0,%1,%2,%3}}, [%4];"
      : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"({_SHARED}(line)) : "memory");
}}"""
        for name, turn in (("load_squares", ""), ("load_squares_turned", ".trans"))
    },
    "start_copy": f"""void start_copy(void* to, const void* from, bool wanted) {{
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
      : : "r"({_SHARED}(to)), "l"(from), "r"(wanted ? 16 : 0) : "memory");
}}""",
}
_KINDS = {"float16": "f16", "bfloat16": "bf16"}


class NvidiaBuilder(GpuBuilder):
    """Beyond `unrolled`, its methods need sm_80. `mappings.kernel.TensorCoreKernel` describes them."""

    native_half = True
    largest_team = 1024
    _LANES = 256  # a GPU starts only so many work groups in a second

    def _text(self, text: str, *sources: UOp, dtype: DType = dtypes.void) -> UOp:
        return self._code.emit(Ops.CUSTOM, *sources, arg=text, dtype=dtype)

    def _call(self, name: str, places: Sequence[Place], *values: UOp) -> None:
        sources = [*(memory.address(position) for memory, position in places), *map(self.settle, values)]
        self._text(f"{name}({', '.join(['{}'] * len(sources))});", *sources)

    def unrolled(self, count: int) -> contextlib.AbstractContextManager[UOp]:
        self._text("#pragma unroll")
        return self.loop(count)

    def multiply_fragments(self, kind: str, total: Place, left: Place, right: Place) -> None:
        self._call(f"multiply_{_KINDS[kind]}", [total, left, right])

    def load_squares(self, fragments: Place, line: Place, turned: bool) -> None:
        self._call("load_squares_turned" if turned else "load_squares", [fragments, line])

    def pair(self, kind: str, low: UOp, high: UOp) -> UOp:
        return self._text(f"pair_{_KINDS[kind]}({{}}, {{}})", self.settle(low), self.settle(high), dtype=dtypes.uint32)

    def exchange(self, value: UOp, distance: int) -> UOp:
        return self._text(f"__shfl_xor_sync(0xffffffffu, {{}}, {distance})", self.settle(value), dtype=value.dtype)

    def from_lane(self, value: UOp, lane: UOp) -> UOp:
        return self._text("__shfl_sync(0xffffffffu, {}, {})", self.settle(value), self.settle(lane), dtype=value.dtype)

    def start_copy(self, to: Place, source: Place, wanted: UOp) -> None:
        self._call("start_copy", [to, source], wanted)

    def close_copies(self) -> None:
        self._text('asm volatile("cp.async.commit_group;" : : : "memory");')

    def await_copies(self, unfinished: int) -> None:
        self._text(f'asm volatile("cp.async.wait_group {unfinished};" : : : "memory");')

    def finish(self, name: str) -> Blueprint:
        blueprint = super().finish(name)
        source = blueprint.source.replace("#include <cuda_fp16.h>", _HALF)
        if blueprint.lanes == 256:  # few enough registers for two groups, one of which computes while the other waits
            source = source.replace("__launch_bounds__(256)", "__launch_bounds__(256, 2)")
        called = [f"{_INLINE} {text}\n" for function, text in _FUNCTIONS.items() if f"{function}(" in source]
        blueprint.source = "".join([_EXACT, *called, source])
        return blueprint


def load_library(library: Any, path: str) -> None:
    """Make one of tinygrad's bindings call this file."""
    ctypes.CDLL.__init__(library, path)
    library._loaded_.add(library.nm)


def find_compiler() -> None:
    """tinygrad looks for NVRTC in a CUDA toolkit only. The one from the `cuda` extra is preferred."""
    packages = importlib.util.find_spec("nvidia")
    folders = [Path(folder) for folder in (packages and packages.submodule_search_locations) or ()]

    def newest(*patterns: str) -> Path | None:
        found = (path for folder in folders for pattern in patterns for path in folder.glob(pattern))
        return max(found, key=lambda path: re.findall(r"\d+", path.parents[1].name + path.name), default=None)

    in_use = "nvrtcVersion" in vars(nvrtc.dll) or "NVRTC_PATH" in os.environ
    if not in_use and (library := newest("*/lib/libnvrtc.so.[0-9][0-9]", "*/bin/**/nvrtc64_*_0.dll")):
        for builtins in library.parent.glob("*nvrtc-builtins[.6]*"):  # NVRTC opens it by name alone
            ctypes.CDLL(str(builtins))
        load_library(nvrtc.dll, str(library))
        if header := newest("*/include/cuda_fp16.h"):
            compiler_cuda.CUDA_PATH = str(header.parents[1])
    if nvrtc.dll.nm not in nvrtc.dll._loaded_:
        raise DeviceError("NVIDIA's kernel compiler is missing; `pip install 'torchless[cuda]'` adds it")


def compiler_version() -> tuple[int, int]:
    compiler_cuda.nvrtc_check(nvrtc.nvrtcVersion(major := ctypes.c_int(), minor := ctypes.c_int()))
    return major.value, minor.value


class Nvrtc(compiler_cuda.NVRTCCompiler):
    """Machine code, which any driver of the compiler's major version loads. For an older driver, PTX that says that
    it is no newer than the GPU: a driver refuses later versions by their number, and no kernel needs them.
    """

    def __init__(self, arch: str, for_older_driver: bool = False) -> None:
        super().__init__(arch, ptx=for_older_driver, cache_key=f"torchless{int(for_older_driver)}")
        self._options = self.compile_options

    def compile(self, src: str) -> bytes:
        self.compile_options = [*self._options, *(["--fmad=false"] if src.startswith(_EXACT) else [])]
        binary = super().compile(src)
        if not self.ptx:
            return binary
        number = int(self.arch[3:])
        version = b"7.8" if number <= 90 else b"8.7" if number in (100, 120) else b"8.8"
        return re.sub(rb"(?m)^\.version \S+", b".version " + version, binary, count=1)


class NvidiaDevice(GpuDevice):
    builder_class = NvidiaBuilder

    def __init__(self, runtime: Compiled) -> None:
        super().__init__(runtime)
        if type(self.renderer) is not CUDARenderer:
            raise DeviceError(f"{self.backend} is set to tinygrad's {type(self.renderer).__name__}, and needs NVRTC")
        self.renderer.compiler = compiler = Nvrtc(self.renderer.target.arch, self._has_older_driver())
        self.identity += f" NVRTC {compiler_version()} {compiler.ptx}"
        self.has_fragments = int(compiler.arch[3:]) >= 80
        forms: dict[Ops, Any] = self._exact_renderer.code_for_op
        forms[Ops.MULACC] = lambda a, b, c, dtype: f"fma({a},{b},{c})"

    def _has_older_driver(self) -> bool:
        return False
