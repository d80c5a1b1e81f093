"""Classes that libraries define in C++. Only the loading of a library that torchless serves works."""

from torch.ops import load_library

__all__ = ["load_library"]
