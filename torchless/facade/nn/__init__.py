"""Layers, parameters and the functions behind them."""

import typing as _typing

from torch.nn import functional, init, modules, parameter
from torch.nn.modules import *
from torch.nn.parameter import Buffer, Parameter, UninitializedBuffer, UninitializedParameter

__getattr__: _typing.Any  # for mypy. `torch._unserved` gives every module one
