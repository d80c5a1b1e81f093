"""Finds the devices behind `cuda`, as `TORCHLESS_DEVICE` asks."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from torchless.engine import signals
from torchless.engine.backends.cpu.cpu_device import CpuDevice
from torchless.engine.environment import using_tinygrad
from torchless.engine.runtime.device import Device
from torchless.errors import DeviceError

if TYPE_CHECKING:
    from torchless.engine.backends.common.backend import Backend

FOLDERS = {
    "METAL": "metal",
    "CUDA": "nvidia",
    "NV": "nvidia",
    "AMD": "amd",
    "HIP": "amd",
    "QCOM": "opencl",
    "CL": "opencl",
}
"""Of the GPUs' back ends, in the order in which `auto` tries them."""
BACKENDS = (*FOLDERS, "CPU")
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
        return _OnDemand(backend, _visible(backend, described(backend).device_class.count(backend)))


def described(backend: str) -> Backend:
    return getattr(signals.import_whole(f"{__package__}.{FOLDERS[backend]}"), backend)


@contextlib.contextmanager
def _opening(backend: str) -> Iterator[None]:
    interface = described(backend).interface
    try:
        with using_tinygrad(DEV=f"{interface}+{backend}" if interface else backend):
            yield
    except Exception as error:  # each driver fails in its own way
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        raise DeviceError((str(error).strip() or type(error).__name__).splitlines()[0][:160]) from error


class _OnDemand(Sequence[Device]):
    """Opening a GPU takes time and some of its memory, and another program may have it to itself."""

    def __init__(self, backend: str, indices: list[int]) -> None:
        self._backend, self._indices, self.device_class = backend, indices, described(backend).device_class
        self.opened: dict[int, Device] = {}

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, position: Any) -> Any:
        if (index := self._indices[position]) not in self.opened:
            with _opening(self._backend):
                self.opened[index] = self.device_class.open(self._backend, index)
        return self.opened[index]


def in_use() -> Sequence[Device]:
    """The GPUs that are open already."""
    found = gpus() if gpus.cache_info().currsize else ()
    return list(found.opened.values()) if isinstance(found, _OnDemand) else found


def toolkit() -> tuple[str, str] | None:
    """`Device.toolkit` of the GPUs, without opening one."""
    found = gpus()
    return found.device_class.toolkit() if found and isinstance(found, _OnDemand) else None


def _visible(backend: str, count: int) -> list[int]:
    """`CUDA_VISIBLE_DEVICES` lists positions, up to the first entry that names no device."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None or (backend in FOLDERS and described(backend).hides_devices):
        return list(range(count))
    entries = itertools.takewhile(lambda entry: entry.strip().isdecimal() and int(entry) < count, listed.split(","))
    return list(dict.fromkeys(map(int, entries)))


def _first_real_gpus() -> Sequence[Device]:
    """Only back ends whose driver is present are tried, since loading the others takes long."""
    reasons = []
    for backend in FOLDERS:
        try:
            if described(backend).is_present() and (devices := open_backend(backend)):
                break
        except DeviceError as error:
            reasons.append(f"{backend}: {error}")
    else:
        devices = ()
    if reasons:
        outcome = f"uses {backend} instead" if devices else "has no GPU"
        warnings.warn(f"torchless found a GPU driver that it cannot use, and {outcome}. {reasons[0]}", stacklevel=1)
    return devices
