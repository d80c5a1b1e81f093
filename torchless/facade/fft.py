"""Discrete Fourier transforms."""

import typing as _typing

from torchless.core.forms.registry import namespace

globals().update(namespace(__name__))

__getattr__: _typing.Any  # for mypy. `torch._unserved` gives every module one
