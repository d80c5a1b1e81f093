"""Where `capture.eager` is offered small work that may have come before. The facade sets both functions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torchless.core.lazy.observing import observers
from torchless.core.tensor import Tensor, devices, tracking
from torchless.core.tensor.thread_state import mode

Composite = Callable[..., Sequence[Tensor]]
_MOST_VALUES = 1 << 15

replay_call: Callable[[Composite, Sequence[Any]], Sequence[Tensor] | None] = lambda function, args: None  # noqa: E731
"""Gives the results of a call that nothing records, or None if it has not made that call."""
replay_pass: Callable[[Any, Any], bool] = lambda running, roots: False  # noqa: E731
"""The same for a `backward.Pass` and its roots. It returns whether it has done all of the work."""


def repeatable(function: Composite) -> Composite:
    """For a long composite whose results follow from its arguments alone: tensors, the first of which is its input,
    and constants. It must call no code of a program's, and have no effect but drawing random numbers.
    """

    @functools.wraps(function)
    def call(*args: Any) -> Sequence[Tensor]:
        layout = args[0]._layout
        is_small = layout.device is devices.CPU and layout.numel <= _MOST_VALUES
        if is_small and not observers and not (mode.enabled and tracking(*args)):
            return replay_call(function, args) or function(*args)
        return function(*args)

    return call
