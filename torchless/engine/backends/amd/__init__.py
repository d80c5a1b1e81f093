"""AMD's GPUs, through tinygrad's own driver or HIP."""

import os

from torchless.engine.backends.common.backend import Backend

# Without a named interface, tinygrad goes on to its PCI driver, which unbinds the kernel's own.
AMD = Backend(
    f"{__name__}.amd_device:KfdDevice",
    "Linux's amdgpu driver (/dev/kfd), a GPU of gfx942, gfx950, gfx11 or gfx12, and ROCm's compiler or LLVM",
    lambda: os.path.exists("/dev/kfd"),
    interface="KFD",
)
HIP = Backend(f"{__name__}.amd_device:HipDevice", "ROCm", hides_devices=True)
