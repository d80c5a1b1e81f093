"""Discrete Fourier transforms."""

from torch._refusal import missing_op as _missing_op
from torchless.core.forms.registry import namespace

globals().update(namespace(__name__))
__getattr__ = _missing_op(__name__)
