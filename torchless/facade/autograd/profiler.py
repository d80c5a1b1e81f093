"""PyTorch's older profiler. Named ranges are shared with `torch.profiler`, which replaces the rest."""

from torch.profiler import record_function
from torch.profiler._events import Averages as EventList

__all__ = ["EventList", "record_function"]
