"""Context parallelism, and ways to mix plain tensors with DTensors."""

from collections.abc import Callable
from typing import Any

from torch.distributed.tensor._dispatch import implicit_replication
from torch.distributed.tensor.experimental._attention import context_parallel
from torch.distributed.tensor.experimental._func_map import local_map


def register_sharding(op: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A rule lists placements that spare communication. Here the op gathers its operands instead, and says so."""
    return lambda rule: rule
