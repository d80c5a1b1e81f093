"""What the compiled call that a thread is in asks of the layers below."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NamedTuple


class Mode(NamedTuple):
    most_steps: int = 12  # in one deferred expression
    window: int = 32  # deferred work is computed after this many later deferred ops, which bounds the memory it holds
    replays: bool = False  # launches wait in a queue, and go to the device together
    searches: bool = False  # tinygrad times variants of the kernels that it schedules


EAGER, COMPILED = Mode(), Mode(most_steps=24, window=64)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.mode = EAGER
        self.is_compiling = False  # as `torch.compiler` reports it
        # In a compiled call whose Python runs, each module is called through this, and may be replayed on its own.
        self.module_caller: Callable[..., Any] | None = None


_SAME: Any = object()
thread = _Thread()
queues: list[Callable[[], None]] = []
"""For each device that queues launches, the function that submits them."""


def call(
    mode: Mode,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    is_compiling: bool = False,
    module_caller: Any = _SAME,
) -> Any:
    state = thread.__dict__  # one look-up of the thread, where each attribute would take its own
    outer = state.copy()
    try:
        state["mode"], state["is_compiling"] = mode, is_compiling
        if module_caller is not _SAME:
            state["module_caller"] = module_caller
        return function(*args, **kwargs)
    finally:
        state |= outer
        if mode.replays and not outer["mode"].replays:
            for submit in queues:
                submit()


def with_module_caller(caller: Any, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (outer := thread.module_caller) is caller:
        return function(*args, **kwargs)
    try:
        thread.module_caller = caller
        return function(*args, **kwargs)
    finally:
        thread.module_caller = outer
