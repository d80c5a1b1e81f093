"""Lets a package import its submodules on first use, which keeps `import torch` quick."""

from collections.abc import Callable
from types import ModuleType

from torchless.engine.signals import import_whole


def import_on_access(package: str, otherwise: Callable[[str], ModuleType] | None = None) -> Callable[[str], ModuleType]:
    """A module-level `__getattr__` that serves the submodules of `package`. Other names go to `otherwise`."""

    def __getattr__(name: str) -> ModuleType:
        try:
            return import_whole(f"{package}.{name}")
        except ModuleNotFoundError as error:
            if error.name != f"{package}.{name}":
                raise
        if otherwise:
            return otherwise(name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return __getattr__
