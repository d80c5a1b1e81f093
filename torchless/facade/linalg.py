"""Linear algebra."""

import typing as _typing

from torchless.core.forms.registry import namespace
from torchless.core.routes.linear_algebra import LinAlgError as LinAlgError

globals().update(namespace(__name__))

__getattr__: _typing.Any  # for mypy. `torch._unserved` gives every module one
