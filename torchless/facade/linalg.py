"""Linear algebra."""

from torchless.core.forms.registry import namespace
from torchless.core.routes.linear_algebra import LinAlgError as LinAlgError

globals().update(namespace(__name__))
