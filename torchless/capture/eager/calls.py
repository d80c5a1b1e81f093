"""Replays the functions that are `repeatable`."""

from collections.abc import Callable, Sequence
from typing import Any

from torchless.capture.eager.flat import DryRun, Flat
from torchless.capture.eager.repeats import Repeats
from torchless.core.dispatch import state
from torchless.core.forms import torch_function
from torchless.core.tensor import Tensor
from torchless.core.tensor.layout import Layout

_repeats = Repeats()


def replay(function: Callable[..., Sequence[Tensor]], args: Sequence[Any]) -> Sequence[Tensor] | None:
    """See `repeating.replay_call`."""
    if not _repeats.is_open():
        return None
    parts, tensors = [function], []
    for each in args:
        if isinstance(each, Tensor):
            if type(each) is not Tensor and _takes_over(type(each)):
                return None
            tensors.append(each)
            each = each._layout
        parts.append(each)
    flat = _repeats.find(signature := tuple(parts), _recorded, signature)
    return flat and flat.run(tensors)


def _takes_over(cls: type) -> bool:
    return cls in state.subclasses or torch_function.overrides(cls)


def _recorded(signature: tuple[Any, ...]) -> Flat:
    (function, *parts), run = signature, DryRun()
    args = [run.blank(each) if type(each) is Layout else each for each in parts]
    return run.flattened(lambda: function(*args))
