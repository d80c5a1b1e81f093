"""PyTorch's older profiler. Named ranges are shared with `torch.profiler`, which replaces the rest."""

from torch._refusal import refusing
from torch.profiler import record_function
from torch.profiler._events import Averages as EventList

__all__ = ["EventList", "emit_nvtx", "profile", "record_function"]

profile = refusing(__name__, "profile", "use torch.profiler.profile")
emit_nvtx = refusing(__name__, "emit_nvtx", "use torch.profiler.profile")
