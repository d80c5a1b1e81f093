"""Pinning the tensors of a batch."""

import contextlib
import queue
from typing import Any

from torch._utils import ExceptionWrapper
from torch.utils.data._utils.collate import _map_contents


def pin_memory(data: Any, device: Any = None) -> Any:
    """Pinned memory serves every GPU, whichever `device` names."""
    return data.pin_memory() if hasattr(data, "pin_memory") else _map_contents(pin_memory, data)


def _pin_memory_loop(in_queue: Any, out_queue: Any, device_id: int, done_event: Any, device: Any) -> None:
    """A thread's work: passes numbered batches on, pinned."""
    while not done_event.is_set():
        with contextlib.suppress(queue.Empty):
            number, batch = in_queue.get(timeout=1)
            try:
                batch = pin_memory(batch)
            except Exception:
                batch = ExceptionWrapper(where=f"in pin memory thread for device {device_id}")
            out_queue.put((number, batch))
