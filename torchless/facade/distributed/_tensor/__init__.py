"""The earlier name of `torch.distributed.tensor`."""

from torch.distributed.tensor import *
