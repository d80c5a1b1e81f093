"""Utilities, each imported on first use."""

from torch._submodules import import_on_access

__getattr__ = import_on_access(__name__)
