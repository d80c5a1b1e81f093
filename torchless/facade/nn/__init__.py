"""Layers, parameters and the functions behind them."""

import importlib
from types import ModuleType

from torch.nn import functional, init, modules, parameter
from torch.nn.modules import *
from torch.nn.parameter import Buffer, Parameter, UninitializedBuffer, UninitializedParameter

__all__ = ["Buffer", "Parameter", "UninitializedBuffer", "UninitializedParameter", "functional", "init", "parameter"]
__all__ += modules.__all__


def __getattr__(name: str) -> ModuleType | type:
    if name in ("attention", "common_types", "parallel", "utils"):
        return importlib.import_module(f"torch.nn.{name}")
    if name == "DataParallel":
        return importlib.import_module("torch.nn.parallel").DataParallel
    raise AttributeError(f"module 'torch.nn' has no attribute {name!r}")
