"""What the setters at the top of `torch` set. Read them as `settings.name`."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torchless.core.tensor.shape_caches import shape_cache, with_caches
from torchless.engine.backends.cpu.cpu_device import pool

__all__ = ["pool"]

deterministic = deterministic_warn_only = False
matmul_precision = "highest"  # a lower one permits, and does not require, faster and coarser products
convolutions_allow_tf32, convolutions_are_deterministic = True, False  # cuDNN's switches
interop_threads = 0

_clearers: list[Callable[[], None]] = []
Function = TypeVar("Function", bound=Callable[..., Any])


def route_cache(function: Function) -> Function:
    """`shape_cache` for what also depends on the number of threads, or on a forced candidate."""
    _clearers.append((cached := shape_cache(function)).cache_clear)  # type: ignore[attr-defined]
    return cached


def with_routes(clear: Callable[[], None]) -> Callable[[], None]:
    """Call it whenever routes are forgotten, for whichever reason."""
    _clearers.append(clear)
    with_caches(clear)
    return clear


def forget_routes() -> None:
    for clear in _clearers:
        clear()


def set_threads(count: int) -> None:
    if count != pool.count:
        pool.set_count(count)
        forget_routes()


class _Thread(threading.local):
    in_convolution = False


_thread = _Thread()


def as_convolution(function: Function) -> Function:
    """The products that it makes follow the switches for convolutions."""

    @functools.wraps(function)
    def marked(*args: Any, **kwargs: Any) -> Any:
        outer = _thread.in_convolution
        try:
            _thread.in_convolution = True
            return function(*args, **kwargs)
        finally:
            _thread.in_convolution = outer

    return cast(Function, marked)


def allows_tf32() -> bool:
    return convolutions_allow_tf32 if _thread.in_convolution else matmul_precision != "highest"


def for_gpus() -> tuple[Any, ...]:
    """All the switches that decide which kernels a GPU's small ops take."""
    return deterministic, matmul_precision, convolutions_allow_tf32, _thread.in_convolution


def is_choice_fixed() -> bool:
    """Whether a GPU must take the same kernel in every run, whatever its timings say."""
    return deterministic or (convolutions_are_deterministic and _thread.in_convolution)
