"""What the built-in layers share: printing their settings, and making and filling their weights."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import init
from torch.nn.modules.module import Module
from torch.nn.parameter import Parameter

Size = int | tuple[int, ...] | list[int]


def settings(module: Module, *names: str, **defaults: Any) -> list[str]:
    """`name=value` for each of `names`, and for each of `defaults` whose value differs from it."""
    changed = [name for name, default in defaults.items() if getattr(module, name) != default]
    return [f"{name}={getattr(module, name)}" for name in (*names, *changed)]


def has_bias(module: Module) -> str:
    return f"bias={module.bias is not None}"


class Layer(Module):
    """A module that prints the attributes named in `_printed`."""

    _printed: tuple[str, ...] = ()

    def extra_repr(self) -> str:
        return ", ".join(settings(self, *self._printed))


def new_parameter(shape: Size, device: Any, dtype: Any, wanted: bool = True) -> Parameter | None:
    return Parameter(torch.empty(shape, device=device, dtype=dtype)) if wanted else None


def reset_weight_and_bias(weight: Tensor, bias: Tensor | None) -> None:
    """Both uniform within 1 / sqrt(fan in)."""
    init.kaiming_uniform_(weight, a=math.sqrt(5))
    if bias is not None:
        fan_in = math.prod(weight.shape[1:])
        bound = 1 / math.sqrt(fan_in) if fan_in else 0
        init.uniform_(bias, -bound, bound)


def reset_to_identity(weight: Tensor | None, bias: Tensor | None = None) -> None:
    if weight is not None:
        init.ones_(weight)
    if bias is not None:
        init.zeros_(bias)
