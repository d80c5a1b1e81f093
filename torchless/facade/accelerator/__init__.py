"""The same GPUs as `torch.cuda`, under names that do not say who made them."""

import torch
from torch._gpus import Selecting as device_index
from torch._gpus import current_device as current_device_index
from torch._gpus import device_count, is_available, synchronize
from torch._gpus import set_device as set_device_index
from torch._streams import current_stream, set_stream
from torch.cuda.memory import (
    empty_cache,
    max_memory_allocated,
    max_memory_reserved,
    memory_allocated,
    memory_reserved,
    memory_stats,
    reset_accumulated_memory_stats,
    reset_peak_memory_stats,
)
from torch.cuda.memory import mem_get_info as get_memory_info


def current_accelerator(check_available: bool = False) -> torch.device | None:
    return torch.device("cuda") if is_available() else None


current_device_idx, set_device_idx = current_device_index, set_device_index
