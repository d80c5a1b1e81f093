"""Linear algebra."""

from torchless.core.dispatch import namespace
from torchless.core.linear_algebra import LinAlgError as LinAlgError

globals().update(namespace(__name__))
