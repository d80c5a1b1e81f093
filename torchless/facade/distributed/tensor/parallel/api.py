"""Applies styles to the modules that a plan names."""

import warnings
from collections.abc import Mapping
from fnmatch import fnmatch

from torch import nn
from torch.distributed.device_mesh import DeviceMesh, _mesh_resources
from torch.distributed.tensor.parallel.style import ParallelStyle


def parallelize_module(
    module: nn.Module,
    device_mesh: DeviceMesh | None = None,
    parallelize_plan: ParallelStyle | Mapping[str, ParallelStyle] | None = None,
    *,
    src_data_rank: int | None = 0,
) -> nn.Module:
    """A plan's keys are paths of submodules, in which each step may have wildcards."""
    mesh = device_mesh or _mesh_resources.get_current_mesh()
    if mesh.ndim != 1:
        raise ValueError(f"Tensor parallelism takes a mesh of one dimension, such as mesh['tp'], and not {mesh}")
    if isinstance(parallelize_plan, ParallelStyle):
        parallelize_plan.src_data_rank = src_data_rank
        return parallelize_plan._apply(module, mesh)
    if parallelize_plan is None:
        warnings.warn("parallelize_module was given no plan, so it changes nothing", stacklevel=2)
    elif not isinstance(parallelize_plan, Mapping):
        raise TypeError(f"A plan is a ParallelStyle or a dict of them, not {type(parallelize_plan).__name__}")
    for path, style in (parallelize_plan or {}).items():
        found = [module]
        for step in path.split(".") if path else ():
            found = [child for parent in found for name, child in parent.named_children() if fnmatch(name, step)]
        if not found:
            warnings.warn(f"The plan names {path!r}, but {type(module).__name__} has no such submodule", stacklevel=2)
        for submodule in found:
            parallelize_module(submodule, mesh, style, src_data_rank=src_data_rank)
    return module
