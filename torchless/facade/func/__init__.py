"""Function transforms, on top of autograd."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import functional as _functional
from torch.func._vmap import vmap
from torch.nn.utils import stateless as _stateless
from torch.utils._pytree import tree_flatten as _flatten

__all__ = ["functional_call", "grad", "grad_and_value", "jvp", "vmap"]


def functional_call(
    module: Any, parameter_and_buffer_dicts: Any, args: Any = None, kwargs: Any = None, **options: bool
) -> Any:
    tensors = parameter_and_buffer_dicts
    if not isinstance(tensors, dict):
        tensors = {name: tensor for group in parameter_and_buffer_dicts for name, tensor in group.items()}
        if len(tensors) < sum(map(len, parameter_and_buffer_dicts)):
            raise ValueError("a name appeared in multiple dictionaries; behavior of functional call is ambiguous")
    return _stateless.functional_call(module, tensors, args, kwargs, **options)


def _has_other_leaves(outputs: list[torch.Tensor], own: list[torch.Tensor]) -> bool:
    """Whether a gradient could flow from `outputs` to any tensor but `own`, so that their history must be kept."""
    seen, waiting = set(), [output.grad_fn for output in outputs]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            if hasattr(node, "variable") and not any(node.variable is tensor for tensor in own):
                return True
            waiting += [following for following, _ in node.next_functions]
    return False


def grad_and_value(func: Callable[..., Any], argnums: Any = 0, has_aux: bool = False) -> Callable[..., Any]:
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        positions = (argnums,) if isinstance(argnums, int) else argnums
        leaves, structure = _flatten(tuple(args[at] for at in positions))
        recording = torch.is_grad_enabled()
        with torch.enable_grad():
            points = _functional._tracked(leaves, create_graph=recording)
            chosen = dict(zip(positions, structure.unflatten(points)))
            result = func(*(chosen.get(at, arg) for at, arg in enumerate(args)), **kwargs)
            value = result[0] if has_aux else result
            if not isinstance(value, torch.Tensor) or value.ndim:
                raise RuntimeError("grad_and_value(f)(*args): Expected f(*args) to return a scalar Tensor")
            keeps = recording and _has_other_leaves([value], points)
            gradients = structure.unflatten(_functional._pull_back(value, points, None, keeps, strict=False))
        if not keeps:
            result = torch.utils._pytree.tree_map_only(torch.Tensor, torch.detach, result)
        return gradients[0] if isinstance(argnums, int) else gradients, result

    return differentiated


def grad(func: Callable[..., Any], argnums: Any = 0, has_aux: bool = False) -> Callable[..., Any]:
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        gradients, result = grad_and_value(func, argnums, has_aux)(*args, **kwargs)
        return (gradients, result[1]) if has_aux else gradients

    return differentiated


def jvp(func: Callable[..., Any], primals: Any, tangents: Any, *, strict: bool = False) -> tuple[Any, Any]:
    """By two backward passes, as there is no forward mode."""
    if not isinstance(primals, tuple) or not isinstance(tangents, tuple):
        raise RuntimeError("jvp(f, primals, tangents): Expected primals and tangents to be tuples")
    return _functional.jvp(func, primals, tangents, create_graph=torch.is_grad_enabled(), strict=strict)
