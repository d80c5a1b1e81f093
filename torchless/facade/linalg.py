"""Linear algebra."""

from torchless.core.dispatch import namespace

globals().update(namespace(__name__))
