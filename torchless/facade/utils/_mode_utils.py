"""Lets a handler compute with a subclass's own memory."""

from torch._C import _DisableTorchDispatch

no_dispatch = _DisableTorchDispatch
