"""Data parallelism in which each rank keeps a shard of every parameter, gradient and optimizer state."""

from torch.distributed.fsdp._fully_shard import FSDPModule, UnshardHandle, fully_shard, register_fsdp_forward_method
from torch.distributed.fsdp._policies import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy
from torch.distributed.fsdp.fully_sharded_data_parallel import *
