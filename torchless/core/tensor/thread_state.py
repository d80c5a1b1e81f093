"""Each thread's autograd settings."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any


class CheckpointHooks(tuple[Any, Any]):
    """A checkpoint's hooks for saved tensors, which show them to no program."""


class _Mode(threading.local):
    enabled = True
    inference = False
    transforming = False  # inside `torch.func`, which also differentiates inference tensors
    anomaly = False  # anomaly mode is on, perhaps without its check for NaN
    detects_nan = False
    saved_hooks: tuple[Callable[[Any], Any], Callable[[Any], Any]] | None = None  # pack and unpack
    passes: tuple[Any, ...] = ()  # the backward passes that are running, outermost first


mode = _Mode()


@contextlib.contextmanager
def overridden(state: threading.local, /, **settings: Any) -> Iterator[None]:
    previous = {name: getattr(state, name) for name in settings}
    vars(state).update(settings)
    try:
        yield
    finally:
        vars(state).update(previous)


changed = functools.partial(overridden, mode)


def transforming() -> contextlib.AbstractContextManager[None]:
    """A transform records its function whatever the modes around it are."""
    return changed(enabled=True, inference=False, transforming=True)


def grad_enabled(enabled: bool) -> contextlib.AbstractContextManager[None]:
    return changed(enabled=enabled and not mode.inference)
