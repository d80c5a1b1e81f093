"""Work on GPU tensors that is done on the CPU. It says so once, and is counted."""

from __future__ import annotations

import collections
import warnings

from torchless.core.lazy import observing
from torchless.core.tensor import devices

departures: collections.Counter[str] = collections.Counter()
"""How many times each op has left the GPU in this process."""


class LeftGpuWarning(UserWarning):
    """An op on GPU tensors was computed on the CPU. The result is right, but the program waited for two transfers."""


def note_departure(name: str, device: devices.device) -> None:
    """Call this when the op `name` is about to compute on the CPU with values that live on `device`."""
    if device is devices.CPU:
        return
    observing.refuse_variant()
    departures[name] += 1
    if departures[name] == 1:
        message = f"torchless runs {name} on the CPU: its operands are copied from {device} and its results back."
        warnings.warn(message, LeftGpuWarning, stacklevel=2)
