"""Special functions."""

from torchless.core.forms.registry import namespace as _namespace

globals().update(_namespace(__name__))
