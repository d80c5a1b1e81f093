"""The older home of `torch.library`'s functions."""

from torch.library import get_ctx

__all__ = ["get_ctx"]
