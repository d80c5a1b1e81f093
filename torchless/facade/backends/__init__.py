"""Switches for the native libraries under PyTorch.

They only permit a faster or less precise method. Those for TF32 and for deterministic convolutions take effect. The
others keep their values and change nothing.
"""

import contextlib
import sys
from types import ModuleType

from torch import _precision


class _Backends(ModuleType):
    fp32_precision = _precision.switch("generic")


sys.modules[__name__].__class__ = _Backends


def flags_frozen() -> bool:
    return False


__allow_nonbracketed_mutation = contextlib.nullcontext
