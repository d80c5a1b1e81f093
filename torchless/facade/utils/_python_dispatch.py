"""What libraries ask before they look at a tensor's storage."""

import torch


def is_traceable_wrapper_subclass(t: object) -> bool:
    """Whether `t` is a tensor subclass that keeps its data in other tensors."""
    return isinstance(t, torch.Tensor) and hasattr(t, "__tensor_flatten__") and hasattr(t, "__tensor_unflatten__")
