"""A GPU's memory, as its driver and our pool report it."""

from typing import Any

from torch import _gpus
from torchless.core.lazy import fusion
from torchless.engine.backends import discovery
from torchless.engine.runtime.memory_pool import MemoryPool

__all__ = [
    "empty_cache",
    "get_allocator_backend",
    "get_per_process_memory_fraction",
    "max_memory_allocated",
    "max_memory_cached",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_cached",
    "memory_reserved",
    "memory_stats",
    "memory_summary",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_max_memory_cached",
    "reset_peak_memory_stats",
    "set_per_process_memory_fraction",
]


def _pool(device: Any) -> MemoryPool:
    fusion.finish_deferred()  # deferred work holds its inputs and not yet its result
    return _gpus.backend(device).memory


def get_allocator_backend() -> str:
    """PyTorch's word for a pool of its own, as opposed to the driver's."""
    return "native"


def empty_cache() -> None:
    for gpu in discovery.in_use():
        fusion.finish_deferred()
        gpu.memory.trim()


def memory_stats(device: Any = None) -> dict[str, int]:
    if not _gpus.is_available():
        return {}
    pool = _pool(device)
    figures = {
        "active": (pool.allocated, pool.peak_allocated),
        "allocated": (pool.allocated, pool.peak_allocated),
        "reserved": (pool.reserved, pool.peak_reserved),
    }
    return {
        f"{name}_bytes.all.{moment}": value
        for name, values in figures.items()
        for moment, value in zip(("current", "peak"), values, strict=True)
    }


def memory_allocated(device: Any = None) -> int:
    return memory_stats(device).get("allocated_bytes.all.current", 0)


def max_memory_allocated(device: Any = None) -> int:
    return memory_stats(device).get("allocated_bytes.all.peak", 0)


def memory_reserved(device: Any = None) -> int:
    return memory_stats(device).get("reserved_bytes.all.current", 0)


def max_memory_reserved(device: Any = None) -> int:
    return memory_stats(device).get("reserved_bytes.all.peak", 0)


def memory_summary(device: Any = None, abbreviated: bool = False) -> str:
    return "".join(f"{name:<30}{value / 2**20:>12.1f} MiB\n" for name, value in memory_stats(device).items())


def reset_peak_memory_stats(device: Any = None) -> None:
    pool = _pool(device)
    pool.peak_allocated, pool.peak_reserved = pool.allocated, pool.reserved


def reset_accumulated_memory_stats(device: Any = None) -> None:
    """`memory_stats` has no running totals."""


reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats
memory_cached, max_memory_cached = memory_reserved, max_memory_reserved


def mem_get_info(device: Any = None) -> tuple[int, int]:
    """Free and total bytes."""
    report = _gpus.backend(device).report()
    return report.free_memory or 0, report.total_memory


def set_per_process_memory_fraction(fraction: float, device: Any = None) -> None:
    if not isinstance(fraction, float):
        raise TypeError("Invalid type for fraction argument, must be `float`")
    if not 0 <= fraction <= 1:
        raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
    _pool(device).limit = fraction * mem_get_info(device)[1]


def get_per_process_memory_fraction(device: Any = None) -> float:
    return min(_pool(device).limit / mem_get_info(device)[1], 1.0)
