"""Build a module without drawing its starting values."""

import inspect
from typing import Any

from torch.nn import Module


def skip_init(module_cls: type[Module], *args: Any, **kwargs: Any) -> Module:
    if not issubclass(module_cls, Module):
        raise RuntimeError(f"Expected a Module; got {module_cls}")
    if "device" not in inspect.signature(module_cls).parameters:
        raise RuntimeError("Module must support a 'device' arg to skip initialization")
    device = kwargs.pop("device", "cpu")
    return module_cls(*args, device="meta", **kwargs).to_empty(device=device)
