"""Whole state dicts of replicated models. Sharded checkpoints are not supported."""

from torch._submodules import import_on_access

__getattr__ = import_on_access(__name__)
