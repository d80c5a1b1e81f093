"""Python's multiprocessing, with `spawn`. Tensors travel as copies, unless `share_memory_` was called first."""

import multiprocessing
from multiprocessing import *

from torch.multiprocessing import reductions
from torch.multiprocessing.spawn import (
    ProcessContext,
    ProcessExitedException,
    ProcessRaisedException,
    spawn,
    start_processes,
)

__all__ = ["ProcessContext", "ProcessExitedException", "ProcessRaisedException", "spawn", "start_processes"]
__all__ += multiprocessing.__all__
__all__ += ["get_all_sharing_strategies", "get_sharing_strategy", "set_sharing_strategy"]

_strategy = "file_descriptor"


def get_all_sharing_strategies() -> set[str]:
    return {"file_descriptor", "file_system"}


def get_sharing_strategy() -> str:
    return _strategy


def set_sharing_strategy(new_strategy: str) -> None:
    """Programs choose "file_system" so that batches use up no descriptors. Here batches are copies, and use none."""
    global _strategy
    if new_strategy not in get_all_sharing_strategies():
        raise AssertionError(f"the sharing strategy must be one of {sorted(get_all_sharing_strategies())}")
    _strategy = new_strategy
