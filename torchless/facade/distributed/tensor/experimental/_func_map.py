"""Lets a function of plain tensors take DTensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._utils import checked
from torch.utils._pytree import tree_flatten, tree_unflatten


def local_map(
    func: Callable[..., Any] | None = None,
    out_placements: Any = None,
    in_placements: Sequence[Any] | None = None,
    in_grad_placements: Sequence[Any] | None = None,
    device_mesh: DeviceMesh | None = None,
    *,
    redistribute_inputs: bool = False,
) -> Any:
    """The placements are listed for the flattened arguments and results, with None for those that are no tensors."""

    def unwrapped(value: Any, at: int) -> Any:
        if not isinstance(value, DTensor):
            return value
        if in_placements and value.placements != checked(in_placements[at], value.device_mesh, value.ndim):
            if not redistribute_inputs:
                raise ValueError(f"Argument {at} lies as {value.placements}. Pass redistribute_inputs=True to move it")
            value = value.redistribute(placements=in_placements[at])
        return value.to_local(grad_placements=in_grad_placements[at] if in_grad_placements else None)

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def mapped(*args: Any, **kwargs: Any) -> Any:
            inputs, structure = tree_flatten(args)
            meshes = [value.device_mesh for value in inputs if isinstance(value, DTensor)]
            result = function(*tree_unflatten([unwrapped(v, at) for at, v in enumerate(inputs)], structure), **kwargs)
            if not meshes:
                return result
            outputs, structure = tree_flatten(result)
            listed = (
                [out_placements] if not out_placements or isinstance(out_placements[0], Placement) else out_placements
            )
            wrapped = [
                DTensor.from_local(value, device_mesh or meshes[0], placements) if isinstance(value, Tensor) else value
                for value, placements in zip(outputs, listed, strict=True)
            ]
            return tree_unflatten(wrapped, structure)

        return mapped

    return decorate if func is None else decorate(func)
