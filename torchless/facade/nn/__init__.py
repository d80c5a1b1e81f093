"""Layers, parameters and the functions behind them."""

from typing import Any

from torch._submodules import import_on_access
from torch.nn import functional, init, modules, parameter
from torch.nn.modules import *
from torch.nn.parameter import Buffer, Parameter, UninitializedBuffer, UninitializedParameter

_submodule = import_on_access(__name__)


def __getattr__(name: str) -> Any:
    return _submodule("parallel").DataParallel if name == "DataParallel" else _submodule(name)
