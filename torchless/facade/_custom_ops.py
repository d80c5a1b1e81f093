"""The older home of `torch.library`'s functions."""

from torch.library import get_ctx, impl_abstract

__all__ = ["get_ctx", "impl_abstract"]
