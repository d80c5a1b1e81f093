"""Runs a kernel on the CPU for a GPU that lacks one of its dtypes, as Apple's lack float64."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchless.core.lazy.departures import note_departure
from torchless.core.tensor import devices
from torchless.core.tensor.layout import Layout
from torchless.engine import compiled
from torchless.engine.backends.cpu.host_memory import SharedAddress
from torchless.engine.runtime.device import Launch


def staged(plan: Launch, tensors: Sequence[tuple[int, Layout]]) -> Launch:
    """The CPU's plan as a GPU's. `tensors` has each handle's position among the arguments, and its layout."""
    place, gpu = tensors[0][1].device, tensors[0][1].backend
    assert gpu is not None and place is not devices.CPU

    def launch(*arguments: Any) -> None:
        note_departure("float64 arithmetic, which this GPU lacks,", place)
        reaches: dict[Any, int] = {}  # tensors on one storage share one copy of it
        for at, layout in tensors:
            end = (arguments[at + 1] + layout.span) * layout.dtype.itemsize
            reaches[arguments[at]] = max(reaches.get(arguments[at], 1), end)
        copies = {handle: np.empty(nbytes, np.uint8) for handle, nbytes in reaches.items()}
        for handle, copy in copies.items():
            gpu.download(copy, gpu.block_at(handle, copy.nbytes))
        before, on_host = {handle: copy.copy() for handle, copy in copies.items()}, list(arguments)
        for at, _ in tensors:
            on_host[at] = SharedAddress(copies[arguments[at]].ctypes.data)
        compiled.call(compiled.EAGER, plan, tuple(on_host), {})
        for handle, copy in copies.items():
            if not np.array_equal(copy, before[handle]):  # a plan does not say which tensors it writes
                gpu.upload(gpu.block_at(handle, copy.nbytes), copy)

    return launch
