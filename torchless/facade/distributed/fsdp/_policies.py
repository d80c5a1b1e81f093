"""The options of `fully_shard`."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class MixedPrecisionPolicy:
    """The shards, their gradients and so the optimizer keep the parameters' own dtype."""

    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    output_dtype: torch.dtype | None = None
    cast_forward_inputs: bool = True


@dataclass
class OffloadPolicy:
    """The shards stay on the mesh's device."""


@dataclass
class CPUOffloadPolicy(OffloadPolicy):
    """The shards and their gradients are on the CPU. Back ends stage their own uploads, whatever `pin_memory` says."""

    pin_memory: bool = True
