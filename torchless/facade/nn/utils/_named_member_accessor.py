"""Replacing a module's tensor by name, which tensordict does for modules with a `__setattr__` of their own."""

from typing import Any

from torch import Tensor, nn

_MISSING: Any = object()


def swap_tensor(module: nn.Module, name: str, tensor: Tensor | None, allow_missing: bool = False) -> Any:
    """Returns what was there. Any tensor may take a parameter's place, and `_MISSING` stands for no attribute."""
    if not isinstance(module, nn.Module) or not (tensor is _MISSING or isinstance(tensor, Tensor | None)):
        raise TypeError(f"swap_tensor takes a module and a tensor, not {type(module)} and {type(tensor)}")
    if not name or "." in name:
        raise KeyError(f"{name!r} is no name of a module's own tensor")
    old = getattr(module, name, _MISSING) if allow_missing else getattr(module, name)
    if not (old is _MISSING or isinstance(old, Tensor | None)):
        raise TypeError(f"attribute `{name}`: {old} is not a tensor")
    registry = next((each for each in (module._parameters, module._buffers) if name in each), None)
    if tensor is _MISSING:
        if old is not _MISSING:
            delattr(module, name)
    elif registry is None:
        setattr(module, name, tensor)
    else:
        registry[name] = tensor
    return old
