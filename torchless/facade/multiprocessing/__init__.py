"""Python's multiprocessing, with `spawn`. Tensors travel between processes as copies, never as shared memory."""

import multiprocessing
from multiprocessing import *

from torch.multiprocessing.spawn import (
    ProcessContext,
    ProcessExitedException,
    ProcessRaisedException,
    spawn,
    start_processes,
)

__all__ = ["ProcessContext", "ProcessExitedException", "ProcessRaisedException", "spawn", "start_processes"]
__all__ += multiprocessing.__all__
