"""The earlier name of `torch.distributed.fsdp`."""

from torch.distributed.fsdp import *  # noqa: F403
