"""The handle that every `register_*_hook` returns."""

from torchless.core.autograd.handles import RemovableHandle

__all__ = ["RemovableHandle"]
