"""The older home of the profiler's named ranges."""

from torch.profiler import record_function

__all__ = ["record_function"]
