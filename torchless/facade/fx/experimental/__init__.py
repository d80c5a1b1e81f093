"""The part of `torch.fx.experimental` that eager code calls."""

from torch._submodules import import_on_access

__getattr__ = import_on_access(__name__)
