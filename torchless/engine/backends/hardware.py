"""What each back end's driver says about its GPU. A figure that the driver does not give is 0."""

import ctypes
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torchless.engine.runtime.device import Device


class Report(NamedTuple):
    name: str
    total_memory: int
    free_memory: int | None = None  # None where the driver does not say
    multi_processor_count: int = 0
    memory_clock_rate: int = 0  # in kHz
    memory_bus_width: int = 0  # in bits
    is_integrated: bool = False


def report(device: Device) -> Report:
    found = _READERS[device.backend](getattr(device, "runtime", None))
    unreserved = max(found.total_memory - device.memory.reserved, 0)
    return found._replace(
        name=found.name or device.name, free_memory=unreserved if found.free_memory is None else found.free_memory
    )


def capability(device: Device) -> tuple[int, int]:
    """NVIDIA's compute capability, or AMD's as ROCm gives it. Other devices have none."""
    architecture = getattr(getattr(device, "runtime", None), "arch", "")
    found = re.match(r"sm_(\d+)(\d)|gfx(\d+)([0-9a-f])[0-9a-f]\b", architecture)
    return (int(found[1] or found[3]), int(found[2] or found[4], 16)) if found else (0, 0)


def _cuda(runtime: Any) -> Report:
    from tinygrad.runtime.ops_cuda import check, cuda

    def attribute(name: str) -> int:
        value, code = ctypes.c_int(), getattr(cuda, f"CU_DEVICE_ATTRIBUTE_{name}")
        check(cuda.cuDeviceGetAttribute(ctypes.byref(value), code, runtime.cu_device))
        return value.value

    name, free, total = ctypes.create_string_buffer(256), ctypes.c_size_t(), ctypes.c_size_t()
    check(cuda.cuCtxSetCurrent(runtime.context))
    check(cuda.cuDeviceGetName(name, len(name), runtime.cu_device))
    check(cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)))
    units, clock, bus = map(attribute, ("MULTIPROCESSOR_COUNT", "MEMORY_CLOCK_RATE", "GLOBAL_MEMORY_BUS_WIDTH"))
    return Report(name.value.decode(), total.value, free.value, units, clock, bus, bool(attribute("INTEGRATED")))


def _nv(runtime: Any) -> Report:
    from tinygrad.runtime.ops_nv import nv_gpu

    names = ("HEAP_SIZE", "HEAP_FREE", "BUS_WIDTH")
    query = nv_gpu.NV2080_CTRL_FB_GET_INFO_V2_PARAMS(fbInfoListSize=len(names))
    for position, name in enumerate(names):
        query.fbInfoList[position].index = getattr(nv_gpu, f"NV2080_CTRL_FB_INFO_INDEX_{name}")
    runtime.iface.rm_control(runtime.subdevice, nv_gpu.NV2080_CTRL_CMD_FB_GET_INFO_V2, query)
    total_kib, free_kib, bus = (query.fbInfoList[position].data for position in range(len(names)))
    units = runtime.num_gpcs * runtime.num_tpc_per_gpc * runtime.num_sm_per_tpc
    return Report("", total_kib << 10, free_kib << 10, units, memory_bus_width=bus)


def _amd(runtime: Any) -> Report:
    folder, properties = Path(runtime.iface.dev_sysfs_path), runtime.iface.props
    total, used = (int((folder / f"mem_info_vram_{name}").read_text()) for name in ("total", "used"))
    return Report("", total, total - used, properties["simd_count"] // properties["simd_per_cu"])


def _hip(runtime: Any) -> Report:
    from tinygrad.runtime.ops_hip import check, hip

    check(hip.hipGetDeviceProperties(found := hip.hipDeviceProp_t(), runtime.device_id))
    return Report(bytes(found.name).decode(), found.totalGlobalMem, None, found.multiProcessorCount)


def _metal(runtime: Any) -> Report:
    from tinygrad.runtime.ops_metal import from_ns_str

    gpu = runtime.sysdevice
    return Report(from_ns_str(gpu.name()), gpu.recommendedMaxWorkingSetSize(), is_integrated=True)


def _opencl(runtime: Any) -> Report:
    from tinygrad.runtime.ops_cl import check, cl

    def figure(code: int, value: Any) -> int:
        check(cl.clGetDeviceInfo(runtime.cl_dev, code, ctypes.sizeof(value), ctypes.byref(value), None))
        return int(value.value)

    return Report(
        "",
        figure(cl.CL_DEVICE_GLOBAL_MEM_SIZE, ctypes.c_uint64()),
        multi_processor_count=figure(cl.CL_DEVICE_MAX_COMPUTE_UNITS, ctypes.c_uint32()),
        is_integrated=bool(figure(cl.CL_DEVICE_HOST_UNIFIED_MEMORY, ctypes.c_uint32())),
    )


def _sharing_host_memory(runtime: Any) -> Report:
    return Report("", os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), is_integrated=True)


_READERS: dict[str, Callable[[Any], Report]] = {
    "CUDA": _cuda,
    "NV": _nv,
    "AMD": _amd,
    "HIP": _hip,
    "METAL": _metal,
    "CL": _opencl,
    "QCOM": _sharing_host_memory,
    "CPU": _sharing_host_memory,
}
