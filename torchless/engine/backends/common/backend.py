"""How a back end introduces itself, before any of its driver is loaded."""

from __future__ import annotations

import ctypes
import dataclasses
import pkgutil
from collections.abc import Callable
from typing import Any


@dataclasses.dataclass
class Backend:
    device_path: str  # of its `GpuDevice`, as "module:Class"
    needs: str  # for `torchless doctor`
    is_present: Callable[[], object] = lambda: False  # whether `auto` should try it. It must be quick
    interface: str | None = None  # the one of tinygrad's that may be used
    hides_devices: bool = False  # its driver applies CUDA_VISIBLE_DEVICES

    @property
    def device_class(self) -> Any:
        return pkgutil.resolve_name(self.device_path)


def first_library(*names: str) -> ctypes.CDLL | None:
    for name in names:
        try:
            return ctypes.CDLL(name)
        except OSError:
            continue
    return None
