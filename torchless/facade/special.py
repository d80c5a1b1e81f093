"""Special functions."""

import typing as _typing

from torchless.core.forms.registry import namespace as _namespace

globals().update(_namespace(__name__))

__getattr__: _typing.Any  # for mypy. `torch._unserved` gives every module one
