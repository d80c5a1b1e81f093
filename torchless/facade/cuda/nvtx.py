"""Marks for NVIDIA's profilers, which get none from here. `torch.profiler.record_function` names a range."""

import contextlib
import itertools
import threading
from collections.abc import Iterator
from typing import Any

_thread, _ids = threading.local(), itertools.count(1)


def range_push(msg: str) -> int:
    """The depth of the range, from 0."""
    _thread.depth = getattr(_thread, "depth", 0) + 1
    return _thread.depth - 1


def range_pop() -> int:
    depth = getattr(_thread, "depth", 0) - 1
    _thread.depth = max(depth, 0)
    return depth


def range_start(msg: str) -> int:
    return next(_ids)


def range_end(range_id: int) -> None: ...


def mark(msg: str) -> None: ...


@contextlib.contextmanager
def range(msg: str, *args: Any, **kwargs: Any) -> Iterator[None]:
    range_push(msg.format(*args, **kwargs))
    try:
        yield
    finally:
        range_pop()
