"""Context parallelism, and ways to mix plain tensors with DTensors."""

from torch.distributed.tensor._dispatch import implicit_replication
from torch.distributed.tensor.experimental._attention import context_parallel
from torch.distributed.tensor.experimental._func_map import local_map
