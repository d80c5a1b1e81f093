"""The parts of torch.distributed that torchless lacks but libraries import, or test for with `isinstance`."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any

from torch._refusal import refusing

_SHARDING = (
    "torchless does not shard tensors between processes. Replicate the model with DistributedDataParallel, "
    "or spread it over one process's devices with a device map."
)

_FSDP_1 = (
    "FullyShardedDataParallel BackwardPrefetch CPUOffload MixedPrecision ShardingStrategy StateDictType "
    "FullStateDictConfig FullOptimStateDictConfig ShardedStateDictConfig ShardedOptimStateDictConfig"
)
_FSDP_2 = "FSDPModule fully_shard register_fsdp_forward_method CPUOffloadPolicy MixedPrecisionPolicy OffloadPolicy"
_MESH = "DeviceMesh init_device_mesh"

# Each module's names, parents before children.
_REFUSED = {
    "": _MESH,
    "device_mesh": _MESH,
    "fsdp": f"{_FSDP_1} {_FSDP_2}",
    "fsdp.fully_sharded_data_parallel": _FSDP_1,
    "fsdp.wrap": "transformer_auto_wrap_policy size_based_auto_wrap_policy lambda_auto_wrap_policy _or_policy",
    "_composable": "",
    "_composable.fsdp": _FSDP_2,
    "tensor": f"DTensor distribute_tensor {_MESH}",
    "tensor._utils": "compute_local_shape_and_global_offset",
    "tensor.placement_types": "",
    "tensor.parallel": "ColwiseParallel RowwiseParallel parallelize_module",
    "_functional_collectives": (
        "AsyncCollectiveTensor all_gather_tensor all_to_all_single all_to_all_single_autograd permute_tensor "
        "wait_tensor"
    ),
}


class Placement:
    """Says how a DTensor would be laid out. Libraries build these at import, so they can be made, though not used."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._arguments = args, kwargs

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(type(self))


def declare(package: str) -> None:
    """Create the modules above inside `package`."""
    made: dict[str, type] = {}
    for path, names in _REFUSED.items():
        full_name = f"{package}.{path}".rstrip(".")
        if path:
            parent, _, child = full_name.rpartition(".")
            sys.modules[full_name] = module_from_spec(ModuleSpec(full_name, None, is_package=True))
            setattr(sys.modules[parent], child, sys.modules[full_name])
        advice = _SHARDING
        for name in names.split():
            if name not in made:
                made[name] = refusing(full_name, name, advice)
            setattr(sys.modules[full_name], name, made[name])
    placements = {name: type(name, (Placement,), {}) for name in ("Shard", "_StridedShard", "Replicate", "Partial")}
    for path in ("tensor", "tensor.placement_types"):
        vars(sys.modules[f"{package}.{path}"]).update(placements, Placement=Placement)
