"""The CPU under the names that code written for any device calls."""

from typing import Any

import torch
from torch._streams import StreamContext
from torch._submodules import import_on_access
from torchless.core.lazy import fusion

stream = StreamContext
__getattr__ = import_on_access(__name__)


class Stream(torch.Stream):
    def __init__(self, priority: int = -1) -> None:
        super().__init__("cpu", priority, stream_id=0)


def is_available() -> bool:
    return True


def device_count() -> int:
    return 1


def current_device() -> str:
    return "cpu"


def set_device(device: Any) -> None:
    """There is only one."""


def current_stream(device: Any = None) -> Stream:
    return Stream()


def synchronize(device: Any = None) -> None:
    fusion.finish_deferred()
