"""Discrete Fourier transforms."""

from torchless.core.forms.registry import namespace

globals().update(namespace(__name__))
