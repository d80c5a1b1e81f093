"""tinygrad's two kinds of device for AMD's GPUs. Both compile HIP with ROCm's compiler, or else LLVM."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

from tinygrad.renderer.llvmir import LLVMRenderer

from torchless.engine.backends.amd.amd_builder import AmdLlvmBuilder, with_private_arrays
from torchless.engine.backends.common.gpu_device import GpuDevice
from torchless.engine.codegen.gpu_builder import UnrollingBuilder
from torchless.engine.runtime.hardware_report import Report


class AmdDevice(GpuDevice):
    def __init__(self, runtime: Any) -> None:
        super().__init__(runtime)
        self._renders_llvm = isinstance(self.renderer, LLVMRenderer)
        self.builder_class = AmdLlvmBuilder if self._renders_llvm else UnrollingBuilder
        if found := re.match(r"gfx(\d+)([0-9a-f])[0-9a-f]\b", self.renderer.target.arch):
            self.capability = int(found[1]), int(found[2], 16)  # as ROCm gives it

    @classmethod
    def toolkit(cls) -> tuple[str, str]:
        """Programs parse it as numbers, so it is 0.0.0 without ROCm."""
        with contextlib.suppress(OSError):
            installed = Path(os.environ.get("ROCM_PATH", "/opt/rocm"), ".info/version").read_text()
            if found := re.match(r"\d+\.\d+\.\d+", installed):
                return "hip", found[0]
        return "hip", "0.0.0"

    def _binary(self, source: str) -> bytes:
        return self.compile(with_private_arrays(source) if self._renders_llvm else source)


class KfdDevice(AmdDevice):
    def __init__(self, runtime: Any) -> None:
        super().__init__(runtime)
        self.units = runtime.cu_cnt * runtime.xccs

    def _ask_driver(self) -> Report:
        folder = Path(self.runtime.iface.dev_sysfs_path)
        total, used = (int((folder / f"mem_info_vram_{name}").read_text()) for name in ("total", "used"))
        return Report(self.name, total, total - used, self.units, driver=f"amdgpu of Linux {os.uname().release}")


class HipDevice(AmdDevice):
    def __init__(self, runtime: Any) -> None:
        super().__init__(runtime)
        self.units = self.report().multi_processor_count

    def _ask_driver(self) -> Report:
        from tinygrad.runtime.ops_hip import check, hip

        check(hip.hipGetDeviceProperties(found := hip.hipDeviceProp_t(), self.runtime.device_id))
        name, driver = bytes(found.name).decode(), f"ROCm {self.toolkit()[1]}"
        return Report(name, found.totalGlobalMem, None, found.multiProcessorCount, found.clockRate, driver=driver)
