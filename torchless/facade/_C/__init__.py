"""The few names of PyTorch's compiled module that libraries reach for."""

import functools

from torch._C import _nn
from torch._refusal import refusing as _refusing
from torchless.core import overriding as _overriding
from torchless.core.devices import device
from torchless.core.dtypes import dtype
from torchless.core.layout import Size
from torchless.core.random.generator import Generator
from torchless.core.tensor import Tensor as TensorBase
from torchless.engine import discovery as _discovery

_TensorBase = TensorBase
_TensorMeta = type
Graph, Value = (_refusing(__name__, name, "there is no TorchScript") for name in ("Graph", "Value"))
_disabled_torch_function_impl = _overriding.disabled
DisableTorchFunctionSubclass = _overriding.suspended
DisableTorchFunction = functools.partial(_overriding.suspended, modes=True)


def _get_accelerator(check: bool = False) -> device:
    return device("cuda" if _discovery.gpus() else "cpu")


def _is_torch_function_enabled() -> bool:
    return _overriding.state.subclasses


def _log_api_usage_once(event: str) -> None:
    """PyTorch reports to a logger that an embedding program may set. There is none here."""
