"""Special functions."""

from torchless.core.dispatch import namespace as _namespace

globals().update(_namespace(__name__))
