"""Qualcomm's GPUs, through tinygrad's own driver."""

from __future__ import annotations

from torchless.engine.backends.common.gpu_device import GpuDevice
from torchless.engine.runtime.hardware_report import Report, sharing_host_memory


class AdrenoDevice(GpuDevice):
    def _ask_driver(self) -> Report:
        return sharing_host_memory(self.name)
