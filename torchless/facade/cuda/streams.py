"""Where PyTorch defines these, and so where annotations and pickles name them."""

from torch._streams import GpuEvent as Event
from torch._streams import GpuStream as Stream

__all__ = ["Event", "Stream"]
