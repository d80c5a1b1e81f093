"""Pinning the tensors of a batch."""

from typing import Any

from torch.utils.data._utils.collate import _map_contents


def pin_memory(data: Any, device: Any = None) -> Any:
    """Pinned memory serves every GPU, whichever `device` names."""
    return data.pin_memory() if hasattr(data, "pin_memory") else _map_contents(pin_memory, data)
