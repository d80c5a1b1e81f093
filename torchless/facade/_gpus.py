"""Choosing and waiting for a GPU, as `torch.cuda`, `torch.accelerator` and `torch.mps` all do."""

from types import ModuleType
from typing import Any, cast

import torch
from torchless.core.lazy import fusion
from torchless.core.primitives import transfer
from torchless.core.tensor import devices
from torchless.engine.backends import discovery
from torchless.engine.runtime.device import Device


def device_count() -> int:
    return len(discovery.gpus())


def is_available() -> bool:
    return device_count() > 0


def resolve(device: Any = None) -> devices.device:
    """The GPU that a name, an index or None (the current one) stands for."""
    place = devices.device("cuda", device) if device is None or isinstance(device, int) else devices.device(device)
    if place.type in ("cpu", "meta"):
        raise ValueError(f"Expected a cuda device, but got: {place}")
    return devices.resolve(place)


def backend(device: Any = None) -> Device:
    return discovery.gpus()[resolve(device).index or 0]


def current_device() -> int:
    return resolve().index or 0


def set_device(device: Any) -> None:
    """A negative index changes nothing."""
    if not isinstance(device, int) or device >= 0:
        devices.selection.current_gpu = resolve(device).index or 0


class Selecting:
    """Makes a GPU the current one inside a `with` block. None or a negative index changes nothing."""

    def __init__(self, device: Any) -> None:
        keeps = device is None or (isinstance(device, int) and device < 0)
        self.idx = -1 if keeps else resolve(device).index

    def __enter__(self) -> None:
        self.prev_idx = devices.selection.current_gpu
        set_device(self.idx)

    def __exit__(self, *exception: object) -> None:
        devices.selection.current_gpu = self.prev_idx


def synchronize(device: Any = None) -> None:
    """Compute what was deferred, wait for the device, and raise what its kernels reported."""
    place = resolve(device)
    fusion.finish_deferred()
    backend(place).synchronize()
    for check in transfer.after_read_back:
        check(place)


def get_device_module(device: Any = None) -> ModuleType:
    kind = ("cuda" if is_available() else "cpu") if device is None else devices.device(device).type
    if kind not in ("cpu", "cuda", "mps", "xpu", "mtia"):
        raise RuntimeError(f"Device '{kind}' does not have a corresponding module registered as 'torch.{kind}'.")
    return cast(ModuleType, getattr(torch, kind))
