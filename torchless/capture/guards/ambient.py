"""The settings that the core reads by itself, and that no trace therefore sees."""

import abc
import operator
import sys
from typing import Any

from torchless.capture.guards import bytecode
from torchless.capture.guards.object_kinds import is_trusted_module
from torchless.core.dispatch import state
from torchless.core.forms import registry, torch_function
from torchless.core.primitives import settings
from torchless.core.tensor import devices, dtypes
from torchless.core.tensor.thread_state import mode

_LACKS_GIL = not getattr(sys, "_is_gil_enabled", lambda: True)()
_AUTOGRAD = operator.attrgetter("enabled", "inference", "detects_nan")
_SETTINGS = operator.attrgetter(
    "deterministic",
    "deterministic_warn_only",
    "matmul_precision",
    "pool.count",
    "convolutions_allow_tf32",
    "convolutions_are_deterministic",
)


def settings_in_force() -> tuple[Any, ...]:
    return (
        *_AUTOGRAD(mode),
        *_SETTINGS(settings),
        dtypes.default,
        devices.default_device(),
        devices.of_default_type,
        devices.selection.current_gpu,
        len(devices.selection.entered),
        torch_function.state.subclasses,
        torch_function.state.modes,
        abc.get_cache_token(),  # registering a class changes what `isinstance` says
    )


def interceptors() -> tuple[Any, ...]:
    """The interceptors that can change a result, such as autocast's. The profiler's is left out."""
    return tuple(
        each for each in registry._thread.interceptors if not is_trusted_module(getattr(each, "__module__", ""))
    )


def obstacle() -> str | None:
    """Why no call can be recorded or replayed now."""
    if not bytecode.IS_KNOWN:
        return "runs on a Python whose bytecode torchless cannot read yet"
    if _LACKS_GIL:
        return "runs without the GIL, which a guard needs"
    if _is_traced():
        return "runs under a debugger or a coverage tool"
    if state.active and (obstacle := _dispatch_obstacle()):
        return obstacle
    if mode.saved_hooks is not None and mode.enabled:
        return "runs under hooks for saved tensors, as in a checkpoint"
    if mode.detects_nan and mode.enabled:
        return "runs under anomaly detection"
    return None


def _is_traced() -> bool:
    if sys.version_info >= (3, 12):
        tools = sys.monitoring
        if tools.get_tool(tools.DEBUGGER_ID) is not None or tools.get_tool(tools.COVERAGE_ID) is not None:
            return True
    return sys.gettrace() is not None


def _dispatch_obstacle() -> str | None:
    if state.thread.levels:
        return "runs under vmap or a forward derivative"
    if state.thread.modes or state.thread.in_handler or state.thread.hidden:
        return "runs under a TorchDispatchMode, or inside a __torch_dispatch__"
    return None
