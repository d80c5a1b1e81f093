"""Names for running modules, shared by the profiler and `torchless compare`. It also runs beside real PyTorch."""

from typing import Any
from weakref import WeakKeyDictionary


class ModulePaths:
    """Gives names such as `UNet2DModel.mid_block.resnets.0`, after the outermost module that was called."""

    def __init__(self) -> None:
        self._paths: WeakKeyDictionary[Any, str] = WeakKeyDictionary()

    def of(self, module: Any) -> str:
        if module not in self._paths:
            for path, member in module.named_modules(prefix=type(module).__name__):
                self._paths.setdefault(member, path)
        return self._paths[module]
