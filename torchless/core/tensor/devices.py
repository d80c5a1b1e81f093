"""`torch.device`, and the engine's device behind each."""

from __future__ import annotations

import operator
import threading
from typing import Any

from torchless.engine.backends import discovery
from torchless.engine.backends.cpu.cpu_device import host
from torchless.engine.runtime.device import Device

_TYPES = (
    "cpu cuda ipu xpu mkldnn opengl opencl ideep hip ve fpga maia xla lazy vulkan mps meta hpu mtia privateuseone"
).split()
_known: dict[Any, device] = {}


class _Selection(threading.local):
    current_gpu = 0
    default: device | None = None

    def __init__(self) -> None:
        self.entered: list[device] = []


selection = _Selection()


class device:
    """Equal devices are one object."""

    __module__ = "torch"
    __slots__ = ("index", "type")
    type: str
    index: int | None

    def __new__(cls, type: Any = None, index: int | None = None, *, device: Any = None) -> device:
        if isinstance(name := type if device is None else device, cls) and index is None:
            return name
        if isinstance(name, str) and (found := _known.get((name, index))):
            return found
        kind, number = _split(name, index)
        if (kind, number) not in _known:
            made = object.__new__(cls)
            made.type, made.index = kind, number
            _known.setdefault((kind, number), made)
        return _known.setdefault((name, index), _known[kind, number])

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        return f"device(type='{self.type}'{'' if self.index is None else f', index={self.index}'})"

    def __reduce__(self) -> tuple[Any, ...]:
        return device, (self.type,) if self.index is None else (self.type, self.index)

    def __enter__(self) -> device:
        selection.entered.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        selection.entered.pop()


def _split(name: Any, index: int | None) -> tuple[str, int | None]:
    if not isinstance(name, str):
        if index is not None or isinstance(name, bool) or not hasattr(name, "__index__"):
            raise TypeError(f"device() received an invalid combination of arguments - got ({type(name).__name__})")
        if not discovery.gpus():
            raise RuntimeError("Cannot access accelerator device when none is available.")
        name, index = "cuda", operator.index(name)
    kind, colon, number = name.partition(":")
    if kind not in _TYPES:
        raise RuntimeError(f"Expected one of {', '.join(_TYPES)} device type at start of device string: {name}")
    if colon and (not number.isdecimal() or index is not None):
        raise RuntimeError(f"Invalid device string: '{name}'")
    if index is not None and index < 0:
        raise RuntimeError("Device index must not be negative")
    return kind, int(number) if colon else index


CPU, META = device("cpu"), device("meta")


of_default_type = CPU
"""What `set_default_tensor_type` chose. It holds in every thread, and also for `Tensor(...)`."""


def default_device() -> device:
    return selection.entered[-1] if selection.entered else selection.default or of_default_type


def has_chosen_default() -> bool:
    """Choosing the CPU counts too: `as_tensor` then moves a tensor there."""
    return bool(selection.entered or selection.default or of_default_type is not CPU)


def resolve(requested: Any) -> device:
    """The device that a tensor asked for on `requested` (None for the default) reports. Raises if it is not there."""
    place = default_device() if requested is None else device(requested)
    if place is CPU or place.type in ("cpu", "meta"):
        return META if place.type == "meta" else CPU
    if place.index is None:
        place = device(place.type, selection.current_gpu)
    backend(place)
    return place


def backend(place: device) -> Device | None:
    """None for `meta`."""
    if place is CPU or place is META:
        return host if place is CPU else None
    gpus = discovery.gpus()
    if place.type == "cuda" and not gpus:
        raise AssertionError(
            "Torch not compiled with CUDA enabled: torchless found no GPU. `torchless doctor` says why"
        )
    if place.type != "cuda" and not (gpus and place.type == gpus[0].other_type):
        raise RuntimeError(f"PyTorch is not linked with support for {place.type} devices; torchless calls its GPU cuda")
    if (place.index or 0) >= len(gpus):
        raise RuntimeError(f"CUDA error: invalid device ordinal: {place} was asked for, and there are {len(gpus)}")
    return gpus[place.index or 0]


def require_same(first: device, *others: device) -> None:
    for other in others:
        if other is not first:
            raise mismatch(first, other)


def mismatch(first: device, second: device) -> RuntimeError:
    return RuntimeError(
        f"Expected all tensors to be on the same device, but found at least two devices, {first} and {second}!"
    )
