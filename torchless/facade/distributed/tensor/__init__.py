"""Tensors that are spread over the ranks of a mesh."""

from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import _dispatch
from torch.distributed.tensor._api import DTensor
from torch.distributed.tensor._factories import (
    distribute_module,
    distribute_tensor,
    empty,
    full,
    ones,
    rand,
    randn,
    zeros,
)
from torch.distributed.tensor.placement_types import Partial, Placement, Replicate, Shard
