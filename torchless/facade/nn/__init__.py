"""Layers, parameters and the functions behind them."""

from torch.nn import functional, init, modules, parameter
from torch.nn.modules import *
from torch.nn.parameter import Buffer, Parameter, UninitializedBuffer, UninitializedParameter
