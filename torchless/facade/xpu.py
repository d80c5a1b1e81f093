"""There is never an `xpu` device: an Intel GPU is reached through OpenCL, as `cuda`.

Each function answers or raises as in a PyTorch that was built without it.
"""

from typing import Any, NoReturn


def is_available() -> bool:
    return False


def device_count() -> int:
    return 0


def empty_cache() -> None: ...


def manual_seed(seed: int) -> None: ...


def memory_stats(device: Any = None) -> dict[str, int]:
    return {}


def memory_allocated(device: Any = None) -> int:
    return 0


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return False


def _needs_a_device(*args: Any, **kwargs: Any) -> NoReturn:
    raise AssertionError("There is no xpu device. torchless serves an Intel GPU as cuda.")


class Stream:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise RuntimeError("There is no xpu device to make a stream on. torchless serves an Intel GPU as cuda.")


manual_seed_all = manual_seed
is_initialized = is_current_stream_capturing = is_available
max_memory_allocated = memory_reserved = max_memory_reserved = memory_allocated
current_device = current_stream = get_device_name = get_device_properties = synchronize = _needs_a_device
reset_peak_memory_stats = _needs_a_device
