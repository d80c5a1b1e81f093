"""An AMD GPU that compiles kernels, with tinygrad's renderer and LLVM, and runs none."""

from unittest import mock

import llvmlite.binding as llvm
from tinygrad.device import Compiler
from tinygrad.helpers import Target
from tinygrad.renderer.llvmir import AMDLLVMRenderer

from torchless.engine.backends.amd.amd_device import KfdDevice


class Assembler(Compiler):
    """llvmlite stands in for the system's LLVM, which may be missing, and gives text."""

    def __init__(self, arch):
        super().__init__()
        llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
        self._machine = llvm.Target.from_triple("amdgcn-amd-amdhsa").create_target_machine(arch, "+cumode", opt=2)

    def compile(self, src):
        module = llvm.parse_assembly(src)
        module.triple = self._machine.triple
        passes = llvm.create_pass_builder(self._machine, llvm.create_pipeline_tuning_options(speed_level=2))
        passes.getModulePassManager().run(module, passes)
        return self._machine.emit_assembly(module).encode()


def device(arch="gfx1100", system_llvm=False):
    name = f"Mock of {arch}, with {'LLVM' if system_llvm else 'llvmlite'}"
    runtime = mock.Mock(device="AMD", device_name=name, driver_version="", cu_cnt=96, xccs=1)
    if system_llvm:
        runtime.renderer = AMDLLVMRenderer(Target("AMD", arch=arch))
    else:
        with mock.patch("tinygrad.runtime.support.compiler_llvm.AMDLLVMCompiler", Assembler):
            runtime.renderer = AMDLLVMRenderer(Target("AMD", arch=arch))
    runtime.runtime = lambda code: lambda *buffers, **sizes: None
    runtime.allocator._copyout = lambda data, buffer: data.__setitem__(slice(None), bytes(len(data)))
    return KfdDevice(runtime)
