"""Finds the devices behind `cuda`, as `TORCHLESS_DEVICE` asks."""

import contextlib
import ctypes
import functools
import itertools
import os
import pkgutil
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from typing import Any

import tinygrad

from torchless.engine.backends.cpu.cpu_device import CpuDevice
from torchless.engine.environment import using_tinygrad
from torchless.engine.runtime.device import Device
from torchless.errors import DeviceError

BACKENDS = ("CUDA", "NV", "AMD", "HIP", "METAL", "QCOM", "CL", "CPU")
# Without a named interface, NV and AMD go on to tinygrad's PCI drivers, which unbind the kernel's own.
_TARGETS = {"NV": "NVK+NV", "AMD": "KFD+AMD"}
_CLASSES = {
    "CUDA": "nvidia.cuda_device:CudaDevice",
    "NV": "nvidia.nvidia_device:NvidiaDevice",
    "METAL": "metal.metal_device:MetalDevice",
    "CL": "opencl.opencl_device:OpenClDevice",
}
_CHOICES = f"Choose auto, none or one of {', '.join(BACKENDS)}."


@functools.cache
def gpus() -> Sequence[Device]:
    setting = os.environ.get("TORCHLESS_DEVICE", "").strip() or "auto"
    choice = setting.upper()
    if choice == "NONE" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return ()
    if choice == "AUTO":
        return _first_real_gpus()
    if choice not in BACKENDS:
        raise DeviceError(f"TORCHLESS_DEVICE={setting} is not a back end. {_CHOICES}")
    try:
        return open_backend(choice)
    except DeviceError as error:
        raise DeviceError(f"TORCHLESS_DEVICE={setting} is not usable here: {error}. {_CHOICES}") from None


def open_backend(backend: str) -> Sequence[Device]:
    """Every device of one back end, or a DeviceError that says why there is none."""
    if backend == "CPU":
        count = os.environ.get("TORCHLESS_DEVICE_COUNT", "1")
        if not count.isdecimal() or int(count) < 1:
            raise DeviceError(f"TORCHLESS_DEVICE_COUNT={count} is not a positive number")
        return [CpuDevice(f"CPU:{index + 1}") for index in _visible(backend, int(count))]
    with _opening(backend):
        device_class = _prepared(backend)
        found = _OnDemand(backend, device_class, _visible(backend, tinygrad.Device[backend].count()))
    return found if found and found[0] else ()  # the first shows whether the back end works


@contextlib.contextmanager
def _opening(backend: str) -> Iterator[None]:
    try:
        with using_tinygrad(DEV=_TARGETS.get(backend, backend)):
            yield
    except Exception as error:  # each driver fails in its own way
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        raise DeviceError((str(error).strip() or type(error).__name__).splitlines()[0][:160]) from error


class _OnDemand(Sequence[Device]):
    """Opening a GPU takes time and some of its memory, and another program may have it to itself."""

    def __init__(self, backend: str, device_class: Callable[[Any], Device], indices: list[int]) -> None:
        self._backend, self._device_class, self._indices = backend, device_class, indices
        self.opened: dict[int, Device] = {}

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, position: Any) -> Any:
        if (index := self._indices[position]) not in self.opened:
            with _opening(self._backend):
                if index not in self.opened:  # another thread may have come first
                    self.opened[index] = self._device_class(tinygrad.Device[f"{self._backend}:{index}"])
        return self.opened[index]


def in_use() -> Sequence[Device]:
    """The GPUs that are open already."""
    found = gpus() if gpus.cache_info().currsize else ()
    return list(found.opened.values()) if isinstance(found, _OnDemand) else found


def _prepared(backend: str) -> Callable[[Any], Device]:
    """Find what a back end needs before tinygrad opens it, and return the class of its devices."""
    if backend == "CUDA":
        import_module("torchless.engine.backends.nvidia.cuda_device").find_driver()
    if backend in ("CUDA", "NV") and _DRIVERS[backend]():
        import_module("torchless.engine.backends.nvidia.nvidia_device").find_compiler()
    return pkgutil.resolve_name("torchless.engine.backends." + _CLASSES.get(backend, "common.gpu_device:GpuDevice"))


def _visible(backend: str, count: int) -> list[int]:
    """`CUDA_VISIBLE_DEVICES` lists positions, up to the first entry that names no device."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None or backend in ("CUDA", "HIP"):  # their drivers have applied it
        return list(range(count))
    entries = itertools.takewhile(lambda entry: entry.strip().isdecimal() and int(entry) < count, listed.split(","))
    return list(dict.fromkeys(map(int, entries)))


def _first_real_gpus() -> Sequence[Device]:
    """Only back ends whose driver is present are tried, since loading the others takes long."""
    reasons = []
    for backend, is_present in _DRIVERS.items():
        try:
            if is_present() and (devices := open_backend(backend)):
                break
        except DeviceError as error:
            reasons.append(f"{backend}: {error}")
    else:
        devices = ()
    if reasons:
        outcome = f"uses {backend} instead" if devices else "has no GPU"
        warnings.warn(f"torchless found a GPU driver that it cannot use, and {outcome}. {reasons[0]}", stacklevel=1)
    return devices


def _has_library(*names: str) -> ctypes.CDLL | None:
    for name in names:
        try:
            return ctypes.CDLL(name)
        except OSError:
            continue
    return None


def _has_opencl_gpu() -> bool:
    """Whether the platform that tinygrad would use has a GPU. PoCL's devices are CPUs."""
    if sys.platform == "linux" and not any(
        map(os.path.exists, ("/dev/dri", "/dev/dxg", "/dev/mali0", "/dev/kgsl-3d0"))
    ):
        return False
    if (opencl := _has_library("libOpenCL.so.1", "OpenCL.dll")) is None:
        return False
    platform, count, gpu_type = ctypes.c_void_p(), ctypes.c_uint32(), ctypes.c_uint64(1 << 2)
    if opencl.clGetPlatformIDs(1, ctypes.byref(platform), None) != 0:
        return False
    return opencl.clGetDeviceIDs(platform, gpu_type, 0, None, ctypes.byref(count)) == 0 and count.value > 0


_DRIVERS: dict[str, Callable[[], object]] = {
    "METAL": lambda: sys.platform == "darwin",
    "CUDA": lambda: _has_library("libcuda.so.1", "nvcuda.dll"),
    "NV": lambda: os.path.exists("/dev/nvidiactl"),
    "AMD": lambda: os.path.exists("/dev/kfd"),
    "CL": _has_opencl_gpu,
}
