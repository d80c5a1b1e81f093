"""Call a module with other tensors in place of its parameters and buffers."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.nn import Module

__all__ = ["functional_call"]


def _with_tied_names(current: dict[str, Tensor], given: dict[str, Tensor]) -> dict[str, Tensor]:
    """`given`, extended to every other name of the tensors that it replaces."""
    replacements: dict[int, Tensor] = {}
    for name, tensor in given.items():
        if name in current and replacements.setdefault(id(current[name]), tensor) is not tensor:
            raise ValueError(
                f"functional_call got multiple values for tied keys, such as {name}. Consider tie_weights=False"
            )
    return {name: replacements[id(old)] for name, old in current.items() if id(old) in replacements} | given


@contextlib.contextmanager
def _reparametrize_module(
    module: Module, parameters_and_buffers: dict[str, Tensor], tie_weights: bool = False, strict: bool = False
) -> Iterator[None]:
    current = dict((*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)))
    given = _with_tied_names(current, parameters_and_buffers) if tie_weights else parameters_and_buffers
    if strict and given.keys() != current.keys():
        raise RuntimeError(
            f"Error(s) in reparametrizing for {module._get_name()}:\n\tUnexpected key(s): "
            f"{sorted(given.keys() - current.keys())}.\n\tMissing key(s): {sorted(current.keys() - given.keys())}."
        )

    def restore(members: dict[str, Any], name: str, old: dict[str, Any], key: str) -> None:
        if key in parameters_and_buffers:  # the caller sees what the module assigned meanwhile
            parameters_and_buffers[key] = members[name]
        members.update(old) if old else members.pop(name)

    with contextlib.ExitStack() as undo:
        for key, tensor in given.items():
            path, _, name = key.rpartition(".")
            owner = module.get_submodule(path)
            members = next((group for group in (owner._parameters, owner._buffers) if name in group), owner.__dict__)
            undo.callback(restore, members, name, {name: members[name]} if name in members else {}, key)
            members[name] = tensor
        yield


def functional_call(
    module: Module,
    parameters_and_buffers: dict[str, Tensor],
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    args = () if args is None else args if isinstance(args, tuple) else (args,)
    with _reparametrize_module(module, parameters_and_buffers, tie_weights, strict):
        return module(*args, **(kwargs or {}))
