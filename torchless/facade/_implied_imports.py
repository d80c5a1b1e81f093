"""Submodules of the standard library that importing PyTorch loads, and that programs then use without an import.

Loading them all would slow `import torch`, so each is loaded when its package is asked for it.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

_IMPLIED = {
    "concurrent": ("futures",),
    "importlib": ("abc", "metadata", "resources"),
    "unittest": ("mock",),
    "urllib": ("error", "request", "response"),
}


def _offer_submodules(package: ModuleType) -> None:
    own = vars(package).get("__getattr__")

    def __getattr__(name: str) -> Any:
        if name in _IMPLIED[package.__name__]:
            return import_module(f"{package.__name__}.{name}")
        if own:
            return own(name)
        raise AttributeError(f"module {package.__name__!r} has no attribute {name!r}")

    vars(package)["__getattr__"] = __getattr__


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _offer_submodules(module)


class _Finder:
    """For the packages that are imported after `torch`."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name in _IMPLIED else None
        if spec is None or type(spec.loader) is not SourceFileLoader:
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec


for _name in _IMPLIED.keys() & sys.modules.keys():
    _offer_submodules(sys.modules[_name])
sys.meta_path.insert(0, _Finder)
