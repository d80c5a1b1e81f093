"""GPUs that run OpenCL C: any with an OpenCL driver, and Qualcomm's through tinygrad's own."""

from __future__ import annotations

import ctypes
import os
import sys

from torchless.engine.backends.common.backend import Backend, first_library


def _has_gpu() -> bool:
    """Whether the platform that tinygrad would use has a GPU. PoCL's devices are CPUs."""
    nodes = "/dev/dri", "/dev/dxg", "/dev/mali0", "/dev/kgsl-3d0"
    if sys.platform == "linux" and not any(map(os.path.exists, nodes)):
        return False
    if (opencl := first_library("libOpenCL.so.1", "OpenCL.dll")) is None:
        return False
    platform, count, gpu_type = ctypes.c_void_p(), ctypes.c_uint32(), ctypes.c_uint64(1 << 2)
    if opencl.clGetPlatformIDs(1, ctypes.byref(platform), None) != 0:
        return False
    return opencl.clGetDeviceIDs(platform, gpu_type, 0, None, ctypes.byref(count)) == 0 and count.value > 0


CL = Backend(
    f"{__name__}.opencl_device:OpenClDevice",
    "an OpenCL driver; PoCL (Debian: pocl-opencl-icd) is one for the CPU",
    _has_gpu,
)
QCOM = Backend(f"{__name__}.adreno_device:AdrenoDevice", "an Adreno GPU")
