"""What the setters at the top of `torch` set. Read them as `settings.name`."""

from typing import Any

from torchless.engine.backends.cpu.cpu_device import pool

__all__ = ["pool"]

deterministic = deterministic_warn_only = False
matmul_precision = "highest"  # a lower one permits, and does not require, faster and coarser products
interop_threads = 0

divided_for_threads: list[Any] = []
"""The caches of plans that cut their work for a number of threads."""


def set_threads(count: int) -> None:
    if count != pool.count:
        pool.count = count
        for cache in divided_for_threads:
            cache.cache_clear()
