"""Discrete Fourier transforms."""

from torchless.core.dispatch import namespace

globals().update(namespace(__name__))
