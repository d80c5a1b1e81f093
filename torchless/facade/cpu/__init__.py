"""The CPU under the names that code written for any device calls."""

from collections.abc import Callable
from typing import Any

import torch
from torch._streams import StreamContext
from torchless.core.lazy import fusion
from torchless.engine import signals
from torchless.engine.backends.cpu.cpu_device import host

stream = StreamContext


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
    host.synchronize()


def _asks_for(feature: str) -> Callable[[], bool]:
    def is_supported() -> bool:
        with signals.held():
            from llvmlite.binding import get_host_cpu_features

        return bool(get_host_cpu_features().get(feature))

    return is_supported


# Quantisers choose their ranges by these, so they describe the CPU and not torchless's kernels.
_is_avx2_supported, _is_avx512_supported = _asks_for("avx2"), _asks_for("avx512f")
_is_avx512_bf16_supported, _is_vnni_supported = _asks_for("avx512bf16"), _asks_for("avx512vnni")
_is_amx_tile_supported, _is_amx_fp16_supported = _asks_for("amx-tile"), _asks_for("amx-fp16")


is_initialized = is_available
