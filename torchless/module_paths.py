"""Names for running modules, shared by the profiler and `torchless compare`. It also runs beside real PyTorch."""

from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary


class ModulePaths:
    """Gives names such as `UNet2DModel.mid_block.resnets.0`, after the outermost module that was called."""

    def __init__(self) -> None:
        self._paths: WeakKeyDictionary[Any, str] = WeakKeyDictionary()

    def of(self, module: Any) -> str:
        if module not in self._paths:
            for path, member in module.named_modules(prefix=type(module).__name__):
                self._paths.setdefault(member, path)
        return self._paths[module]


class OwnedModulePaths(ModulePaths):
    """Names a module after the outermost noted one that holds it, even if that one is never called."""

    def __init__(self) -> None:
        super().__init__()
        self._known: WeakValueDictionary[int, Any] = WeakValueDictionary()

    def note(self, module: Any) -> None:
        self._known[id(module)] = module

    def of(self, module: Any) -> str:
        if module not in self._paths:
            members = [(owner, vars(owner).get("_modules", {})) for owner in reversed(list(self._known.values()))]
            owners = {id(member): owner for owner, held in members for member in held.values()}
            outermost = module
            while id(outermost) in owners:
                outermost = owners.pop(id(outermost))
            super().of(outermost)
        return super().of(module)
