"""AMD's GPUs: through tinygrad's runtime, which needs no ROCm, or through HIP."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from typing import Any

import llvmlite
from tinygrad.helpers import DEV
from tinygrad.renderer.llvmir import LLVMRenderer
from tinygrad.runtime.autogen import amdgpu_drm

from torchless.engine import tinygrad_compat
from torchless.engine.backends.amd import AMD, kfd_topology
from torchless.engine.backends.amd.amd_builder import AmdLlvmBuilder, HipBuilder
from torchless.engine.backends.amd.amdgpu_compiler import UNOPTIMISED, AmdLlvmliteRenderer
from torchless.engine.backends.common.backend import Card
from torchless.engine.backends.common.gpu_device import GpuDevice
from torchless.engine.runtime.hardware_report import Report

_SUPPORTED = "gfx11", "gfx12", "gfx942", "gfx950"  # by tinygrad's runtime


class AmdDevice(GpuDevice):
    kernel_families = "amd", "gpu"
    has_rocrand = True

    def __init__(self, runtime: Any) -> None:
        super().__init__(runtime)
        self.builder_class, self.gcn_arch = HipBuilder, self.renderer.target.arch
        if isinstance(self.renderer, LLVMRenderer):
            self.builder_class, self.unoptimised_mark = AmdLlvmBuilder, UNOPTIMISED
            self.identity += f" llvmlite {llvmlite.__version__}"
        self.has_byte_instructions = isinstance(self.renderer, AmdLlvmliteRenderer)  # which other renderers lack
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


class KfdDevice(AmdDevice):
    def __init__(self, runtime: Any) -> None:
        tinygrad_compat.prefer_renderer(runtime, AmdLlvmliteRenderer)
        super().__init__(runtime)
        self.multiprocessors = runtime.cu_cnt * runtime.xccs
        wave = 32 if self.capability >= (10, 0) else 64
        self.resident_threads = self.multiprocessors * 32 * wave  # a compute unit holds 32 waves

    @classmethod
    def cards(cls, backend: str) -> list[Card]:
        if DEV.interface == AMD.interface:
            with contextlib.suppress(OSError):
                if nodes := kfd_topology.gpu_nodes():
                    return [_card(ordinal, node) for ordinal, node in enumerate(nodes)]
        return cls._cards_by_opening(backend)

    @classmethod
    def _cards_by_opening(cls, backend: str) -> list[Card]:
        """An external card is in no topology, and tinygrad gives a count only once it has opened a card."""
        cards: list[Card] = []
        count = None
        while count is None or len(cards) < count:
            try:
                device = cls.open(backend, len(cards))
            except AssertionError as refusal:  # of an architecture
                if "Unsupported arch" not in str(refusal):
                    raise
                cards.append(Card(len(cards), unsupported=str(refusal)))
            except RuntimeError:  # past the last card
                if count is not None or not cards:
                    raise
                break
            else:
                count = device.runtime.count()
                cards.append(Card(len(cards), device.name, f"{device.identity} {len(cards)}"))
        return cards

    def _ask_driver(self) -> Report:
        interface = self.runtime.iface
        if self.runtime.is_am():  # an external card, which this process has to itself
            return Report(self.name, interface.dev_impl.vram_size, None, self.multiprocessors, driver="tinygrad's AM")

        is_apu = bool(interface.drm_dev_info.ids_flags & amdgpu_drm.AMDGPU_IDS_FLAGS_FUSION)
        vram, gtt = (_memory(interface.dev_sysfs_path, domain) for domain in ("vram", "gtt"))
        # Since Linux 6.10, an APU allocates from system memory (GTT) if that is more than the BIOS's carve-out.
        total, free = gtt if is_apu and gtt[0] > vram[0] else vram
        driver = f"amdgpu of Linux {os.uname().release}"
        return Report(self.name, total, free, self.multiprocessors, is_integrated=is_apu, driver=driver)


def _memory(folder: str, domain: str) -> tuple[int, int | None]:
    """Total and free bytes. A sandbox may hide them."""
    try:
        total, used = (int(Path(folder, f"mem_info_{domain}_{name}").read_text()) for name in ("total", "used"))
    except OSError:
        return 0, None
    return total, total - used


def _card(ordinal: int, node: kfd_topology.Node) -> Card:
    unsupported = "" if node.arch.startswith(_SUPPORTED) else f"Unsupported arch: {node.arch}"
    return Card(ordinal, node.arch, f"{node} {os.uname().release} {llvmlite.__version__}", node.uuid, unsupported)


class HipDevice(AmdDevice):
    def __init__(self, runtime: Any) -> None:
        super().__init__(runtime)
        self.multiprocessors = (report := self.report()).multi_processor_count
        self.resident_threads = self.multiprocessors * report.max_threads_per_multi_processor

    def _is_out_of_memory(self, error: Exception) -> bool:
        return str(error).startswith("HIP Error 2,")  # hipErrorOutOfMemory

    def _ask_driver(self) -> Report:
        from tinygrad.runtime.ops_hip import check, hip

        check(hip.hipGetDeviceProperties(found := hip.hipDeviceProp_t(), self.runtime.device_id))
        name, driver = bytes(found.name).decode(), f"ROCm {self.toolkit()[1]}"
        report = Report(name, found.totalGlobalMem, None, found.multiProcessorCount, found.clockRate, driver=driver)
        return report._replace(max_threads_per_multi_processor=found.maxThreadsPerMultiProcessor)
