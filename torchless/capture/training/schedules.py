"""Whether a replay may step a learning-rate schedule as Python: the rest of the call must not see what that changes."""

import math
from typing import Any

from torchless.capture.guards import purity
from torchless.capture.guards.reach import Reach
from torchless.capture.guards.trace import Trace

_CHANGING = frozenset(("last_epoch", "_step_count", "_last_lr", "T_i", "T_cur"))  # the attributes that a step sets
_PLAIN_ATTRIBUTES = frozenset(name for name in vars(math) if name[0] != "_")


def obstacle(schedule: Any, reach: Reach | None, trace: Trace) -> str | None:
    if not is_contained(schedule):
        return "steps a schedule whose class is not PyTorch's, or whose function may have effects"
    if reach is None:
        return None
    is_opened = any(kind is object or hasattr(kind, "get_last_lr") for kind in trace.opened)
    has_group = any(type(value) is dict and "lr" in value and "params" in value for value in reach.values)
    if is_opened or has_group or not _CHANGING.isdisjoint(reach.names):
        return "steps a schedule, and also reads its state or the optimizer's options"
    return None


def is_contained(schedule: Any) -> bool:
    """Whether its step can change only itself, the schedules in it and the optimizer's options."""
    if not type(schedule).__module__.startswith("torch.optim."):
        return False
    for name, value in vars(schedule).items():
        for part in value if type(value) is list else (value,):
            if callable(part) and not _is_pure(part):
                return False
            if name == "_schedulers" and not is_contained(part):
                return False
    return True


def _is_pure(function: Any) -> bool:
    names = purity.attributes_of(function, lambda module: module is math)
    return names is not None and _PLAIN_ATTRIBUTES.issuperset(names)
