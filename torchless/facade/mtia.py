"""There is never an `mtia` device."""

from torch.xpu import device_count, is_available, is_initialized
