"""Compiles the kernels of a CPU with AVX-512 and AMX on any x86 CPU, and prints their intrinsics and peepholes.

No kernel runs.
"""

import re
from unittest import mock

import llvmlite.binding

import torch
import torch.nn.functional as F
from torchless.engine.backends.cpu import amx
from torchless.engine.backends.cpu.cpu_device import CpuDevice
from torchless.engine.codegen import llvm

FEATURES = frozenset({"avx", "avx2", "fma", "f16c", "avx512f", "avx512_bf16", "avx512_vnni"})
llvm._target_machine(2)
machine = llvmlite.binding.Target.from_triple("x86_64-none-unknown-elf").create_target_machine("sapphirerapids")
called = set()


def compile_only(device, blueprint):
    with mock.patch.dict(llvm._idle_machines, {2: [machine]}):
        llvm.LlvmliteCompiler().compile(blueprint.source)
    called.update(re.findall(r"@llvm\.([\w.]+)", blueprint.source))
    return device.load_source(f"define {llvm.ABI}void @kernel(ptr %cells, i64 %first, i64 %end) {{ ret void }}")


def noting_peepholes(optimised, apply=llvm._with_peepholes):
    called.update(re.findall(r"%(ahead|halves)\.", text := apply(optimised)))
    return text


llvm._with_peepholes = noting_peepholes
llvm.cpu_features, amx.is_usable, CpuDevice.load = lambda: FEATURES, lambda: True, compile_only
torch._int_mm(torch.empty(64, 256, dtype=torch.int8), torch.empty(128, 256, dtype=torch.int8).t())
for columns in (128, 130):
    F.linear(torch.empty(128, 256, dtype=torch.bfloat16), torch.empty(columns, 256, dtype=torch.bfloat16))
codes = (torch.empty(256, 256, dtype=torch.uint8) & 15).long()
F.linear(torch.empty(1, 256), torch.empty(16).expand(256, 16).gather(1, codes))
torch.empty(256, 128, dtype=torch.bfloat16).t() @ torch.empty(256, 130, dtype=torch.bfloat16)
for stride in (2, 3):
    F.conv2d(torch.empty(1, 32, 64, 64), torch.empty(64, 32, 3, 3), stride=stride, padding=1)
gradient = torch.empty(1, 64, 32, 32)
torch.nn.grad.conv2d_input((1, 32, 64, 64), torch.empty(64, 32, 3, 3), gradient, 2, 1)
torch.empty(99, 2, dtype=torch.float16)[:, 0].sum()
print(*sorted(called))
