"""Function transforms, on top of autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.func._derivatives import grad, grad_and_value, hessian, jacfwd, jacrev, jvp, vjp
from torch.func._vmap import vmap
from torch.nn.utils import stateless as _stateless

__all__ = [
    "functional_call",
    "grad",
    "grad_and_value",
    "hessian",
    "jacfwd",
    "jacrev",
    "jvp",
    "stack_module_state",
    "vjp",
    "vmap",
]


def functional_call(
    module: Any, parameter_and_buffer_dicts: Any, args: Any = None, kwargs: Any = None, **options: bool
) -> Any:
    tensors = parameter_and_buffer_dicts
    if not isinstance(tensors, dict):
        tensors = {name: tensor for group in parameter_and_buffer_dicts for name, tensor in group.items()}
        if len(tensors) < sum(map(len, parameter_and_buffer_dicts)):
            raise ValueError("a name appeared in multiple dictionaries; behavior of functional call is ambiguous")
    return _stateless.functional_call(module, tensors, args, kwargs, **options)


def stack_module_state(models: Sequence[Any]) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
    """The parameters and the buffers of an ensemble, each with a first dimension for `vmap`."""
    if len({(type(model), model.training) for model in models}) != 1:
        raise RuntimeError("stack_module_state needs at least one model, and all of one class and one training mode")

    def stacked(states: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        return {
            name: torch.stack([state[name].detach() for state in states]).requires_grad_(first.requires_grad)
            for name, first in states[0].items()
        }

    parameters = stacked([dict(model.named_parameters()) for model in models])
    return parameters, stacked([dict(model.named_buffers()) for model in models])
