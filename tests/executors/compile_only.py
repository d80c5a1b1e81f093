"""Compiles every candidate for a GPU that is not here: by NVRTC, or for AMD by LLVM. Fails if registers spill.

python tests/executors/compile_only.py sm_90|gfx1100|... [WORD ...]
"""

import os
import re
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import every_candidate
import mock_amd
import mock_cuda
from tinygrad.runtime.autogen import nvrtc
from tinygrad.runtime.support import compiler_cuda

from torchless.core.primitives import atomic_sums
from torchless.core.routes import tuning
from torchless.engine.backends import discovery
from torchless.engine.backends.amd.amdgpu_compiler import scratch_bytes

arch, *words = sys.argv[1:]
spilled = []


def with_nvrtc():
    os.environ["MOCK_CUDA_CAPABILITY"], logs, destroy = arch[3:], [], nvrtc.nvrtcDestroyProgram

    def keep_log(program):
        sizes = nvrtc.nvrtcGetProgramLog, nvrtc.nvrtcGetProgramLogSize, compiler_cuda.nvrtc_check
        logs.append(compiler_cuda._get_bytes(program._obj, *sizes).decode())
        return destroy(program)

    mock_cuda.install(executes=False)
    device, nvrtc.nvrtcDestroyProgram = discovery.open_backend("CUDA")[0], keep_log
    device.renderer.compiler.compile_options += ["--ptxas-options=-v", "--no-cache"]
    return device, lambda binary: sum(
        map(int, re.search(r"(\d+) bytes stack frame, (\d+) bytes spill", logs.pop()).groups())
    )


gpu, bytes_spilled = with_nvrtc() if arch.startswith("sm_") else (mock_amd.device(arch), scratch_bytes)


def compile_afresh(source):
    binary = gpu.renderer.compiler.compile(source)
    if nbytes := bytes_spilled(binary):
        spilled.append(nbytes)
        print(f"SPILLS {nbytes} bytes:")
    return binary


gpu.compile = compile_afresh
discovery.gpus, atomic_sums._try = lambda: [gpu], lambda device, dtype: None
tuning._is_sound, tuning.BUDGET_SECONDS = lambda problem, candidate: True, 0
sys.exit(every_candidate.main(words, compares=False) or bool(spilled))
