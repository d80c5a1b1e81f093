"""An AMD GPU that compiles kernels and runs none."""

from unittest import mock

from tinygrad.helpers import Target

from torchless.engine.backends.amd.amd_device import KfdDevice
from torchless.engine.backends.amd.amdgpu_compiler import AmdLlvmliteRenderer

APUS = "gfx1036", "gfx1103", "gfx115"


def runtime(arch="gfx1100"):
    """What tinygrad's device has once it is open."""
    opened = mock.Mock(device="AMD", device_name=f"Mock of {arch}", driver_version="", cu_cnt=96, xccs=1, renderers=[])
    opened.renderer = AmdLlvmliteRenderer(Target("AMD", arch=arch))
    opened.is_am.return_value, opened.iface.drm_dev_info.ids_flags = False, int(arch.startswith(APUS))
    opened.runtime = lambda code: lambda *buffers, **sizes: None
    opened.allocator._copyout = lambda data, buffer: data.__setitem__(slice(None), bytes(len(data)))
    return opened


def device(arch="gfx1100"):
    gpu = KfdDevice(runtime(arch))
    gpu.free_bytes = lambda: 1 << 34
    gpu.needs_trials = False
    return gpu


def assembly(gpu, source):
    compiler = gpu.renderer.compiler
    machine, module = compiler.lower(compiler.least_spilling(source)[0] if "@llvm.amdgcn.wmma" in source else source)
    return machine.emit_assembly(module)
