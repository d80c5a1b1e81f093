"""The few names of PyTorch's compiled module that libraries reach for."""

import functools

from torch._C import _cpu, _functorch, _nn
from torch._C._dispatch_keys import DispatchKey, DispatchKeySet, _ExcludeDispatchKeyGuard
from torch._refusal import refusing as _refusing
from torchless.core.dispatch import state as _dispatch
from torchless.core.dispatch.operators import Tag
from torchless.core.dispatch.schema import Schema as FunctionSchema
from torchless.core.forms import torch_function as _overriding
from torchless.core.random.generator import Generator
from torchless.core.tensor import Tensor as TensorBase
from torchless.core.tensor import thread_state as _autograd
from torchless.core.tensor.devices import device
from torchless.core.tensor.dtypes import dtype
from torchless.core.tensor.layout import Size
from torchless.engine.backends import discovery as _discovery

_TensorBase = TensorBase
_TensorMeta = type
_has_xpu = False
Graph, Value, TensorType = (
    _refusing(__name__, name, "there is no TorchScript") for name in ("Graph", "Value", "TensorType")
)
_disabled_torch_function_impl = _overriding.disabled
_disabled_torch_dispatch_impl = TensorBase.__torch_dispatch__
_DisableTorchDispatch = functools.partial(_dispatch.changed, hidden=True)
_AutoDispatchBelowAutograd = functools.partial(_autograd.changed, enabled=False)
DisableTorchFunctionSubclass = _overriding.suspended
DisableTorchFunction = functools.partial(_overriding.suspended, modes=True)


def _get_accelerator(check: bool = False) -> device:
    return device("cuda" if _discovery.gpus() else "cpu")


def _is_torch_function_enabled() -> bool:
    return _overriding.state.subclasses


def _len_torch_dispatch_stack() -> int:
    return len(_dispatch.thread.modes)


def _are_functorch_transforms_active() -> bool:
    return bool(_dispatch.thread.levels)


def _log_api_usage_once(event: str) -> None:
    """PyTorch reports to a logger that an embedding program may set. There is none here."""


def _get_tracing_state() -> None:
    """No TorchScript graph is ever being recorded."""


def _jit_switch(enabled: bool) -> None:
    """These choose how TorchScript is optimised, and scripted code runs as Python here."""


_jit_set_profiling_executor = _jit_set_profiling_mode = _jit_set_texpr_fuser_enabled = _jit_switch
_jit_override_can_fuse_on_cpu = _jit_override_can_fuse_on_gpu = _jit_set_nvfuser_enabled = _jit_switch


def _cuda_getCurrentRawStream(index: int) -> int:
    from torch.cuda import current_stream

    return current_stream(index).cuda_stream  # type: ignore[attr-defined]


def _cuda_clearCublasWorkspaces() -> None:
    """Workspaces come from the pool that `empty_cache` trims."""


def _get_privateuse1_backend_name() -> str:
    return "privateuseone"


def _is_tracing() -> bool:
    return False
