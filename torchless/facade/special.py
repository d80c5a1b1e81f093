"""Special functions."""

from torch._refusal import missing_op as _missing_op
from torchless.core.forms.registry import namespace as _namespace

globals().update(_namespace(__name__))
__getattr__ = _missing_op(__name__)
