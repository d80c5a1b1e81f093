"""Switches for the native libraries under PyTorch.

They only permit a faster or less precise method. torchless uses none of those libraries, so the switches keep their
values and change nothing.
"""

from torch._submodules import import_on_access

fp32_precision = "none"
__getattr__ = import_on_access(__name__)
