"""Automatic differentiation."""

from typing import Any as _Any

from torch.autograd.anomaly_mode import detect_anomaly, set_detect_anomaly
from torch.autograd.function import Function
from torch.autograd.grad_mode import enable_grad, inference_mode, no_grad, set_grad_enabled
from torch.autograd.gradcheck import gradcheck, gradgradcheck
from torch.autograd.variable import Variable
from torchless.core.autograd.backward import backward, grad
from torchless.core.dispatch import repeating as _repeating
from torchless.core.forms import call_sites as _call_sites
from torchless.core.tensor import thread_state as _thread_state
from torchless.engine import signals as _signals

__all__ = [
    "Function",
    "Variable",
    "backward",
    "detect_anomaly",
    "enable_grad",
    "grad",
    "gradcheck",
    "gradgradcheck",
    "inference_mode",
    "no_grad",
    "set_detect_anomaly",
    "set_grad_enabled",
]


def _load_passes(*_: object) -> bool:
    _repeating.replay_pass = _signals.import_whole("torchless.capture.eager.passes").replay
    return False


def _load_tracer(*call: _Any) -> _Any:
    _call_sites.trace = _signals.import_whole("torchless.capture.eager.calls").trace
    return _call_sites.trace(*call)


_repeating.replay_pass, _call_sites.trace = _load_passes, _load_tracer


def _is_checkpoint_valid() -> bool:
    """Whether every backward pass that is running accumulates into all leaves, as a reentrant checkpoint needs."""
    return all(each.targets is None for each in _thread_state.mode.passes)
