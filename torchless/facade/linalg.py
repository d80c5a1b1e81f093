"""Linear algebra."""

from torch._refusal import missing_op as _missing_op
from torchless.core.forms.registry import namespace
from torchless.core.routes.linear_algebra import LinAlgError as LinAlgError

globals().update(namespace(__name__))
__getattr__ = _missing_op(__name__)
