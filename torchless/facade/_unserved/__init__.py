"""PyTorch's modules and names that have no code here. They import, because one unused import stops a whole program.

This file is all that `import torch` loads: the inventory is read when a name is first missed.
"""

import atexit
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import FrameType, ModuleType
from typing import Any

from torchless.engine.signals import import_whole


def program_frame(frame: FrameType) -> FrameType:
    """The first frame, from this one outwards, that is not of the import system."""
    while frame.f_back and frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame


def is_ours(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "torchless")


class Fallback:
    """The `__getattr__` of every module of `torch`. It tries the module's own, its submodules, then the inventory."""

    def __init__(self, module: ModuleType) -> None:
        self._module, self.__wrapped__ = module, vars(module).get("__getattr__")
        self._exported = vars(module).pop("__all__", ())  # a program's star import takes the stand-ins too

    def served(self, name: str) -> Any:
        """What the module has code for, or else `Fallback` itself."""
        if self.__wrapped__:
            try:
                return self.__wrapped__(name)
            except AttributeError as error:
                if error.args != (name,):
                    raise
        if "__path__" in vars(self._module):
            inner = f"{self._module.__name__}.{name}"
            if (spec := PathFinder.find_spec(inner, self._module.__path__)) and spec.loader:
                return import_whole(inner)
        return Fallback

    def __call__(self, name: str) -> Any:
        asker = sys._getframe(1)
        if name == "__path__":  # A file here may be a package in PyTorch. Every `from` import asks too.
            if asker.f_code.co_name in ("_find_and_load_unlocked", "find_spec"):
                return []
        elif name == "__all__":
            if not is_ours(program_frame(asker)):
                return import_whole("torch._unserved.lookup").exported(self._module, self._exported)
            if self._exported:
                return self._exported
        elif (value := self.served(name)) is not Fallback:
            return value
        elif not name[:2] == name[-2:] == "__":
            return import_whole("torch._unserved.lookup").attribute(self._module, name, asker)
        raise AttributeError(f"module {self._module.__name__!r} has no attribute {name!r}")


def add_fallback(module: ModuleType) -> None:
    if not isinstance(vars(module).get("__getattr__"), Fallback):
        vars(module)["__getattr__"] = Fallback(module)


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        add_fallback(module)


class _AroundLoader:
    """The same for a loader of another kind, as in a frozen application."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        add_fallback(module)


class Finder:
    """Finds the submodules of `torch`, on disk or else in the inventory."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith("torch.") or name.startswith(__name__):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.loader is None:  # a folder that an upgrade has left behind is no package
            return import_whole("torch._unserved.lookup").module_spec(name, sys._getframe(1))
        if type(spec.loader) is SourceFileLoader:
            spec.loader = _Loader(name, spec.loader.path)
        else:
            spec.loader = _AroundLoader(spec.loader)  # type: ignore[assignment]
        return spec


@atexit.register  # and not `sys.excepthook`, which belongs to the program
def _explain_failure() -> None:
    if getattr(sys, "last_value", None) is not None and not hasattr(sys, "ps1"):
        import_whole("torch._unserved.swallowed").explain(sys.last_value)


sys.meta_path.insert(0, Finder)
