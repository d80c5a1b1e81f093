"""Making distributed tensors and modules."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import DeviceMesh, _mesh_resources
from torch.distributed.tensor import _utils
from torch.distributed.tensor._api import DTensor, DTensorSpec
from torch.distributed.tensor._redistribute import own_part
from torch.distributed.tensor.placement_types import Placement


def distribute_tensor(
    tensor: Tensor,
    device_mesh: DeviceMesh | None = None,
    placements: Sequence[Placement] | None = None,
    *,
    src_data_rank: int | None = 0,
) -> Any:
    """With the values of the rank at `src_data_rank` in each dimension of the mesh. With None, each rank's own."""
    mesh = device_mesh or _mesh_resources.get_current_mesh()
    spec = DTensorSpec(mesh, _utils.checked(placements, mesh, tensor.ndim))
    if not tensor.is_leaf:
        raise RuntimeError("Only a leaf tensor can be distributed. Use DTensor.from_local to keep a history")
    if isinstance(tensor, DTensor):
        if tensor._spec != spec:
            raise ValueError("This is a DTensor with another mesh or other placements. Use its redistribute()")
        return tensor
    whole = tensor.detach().contiguous()
    if not whole.is_meta:
        whole = whole.to(mesh._device(), copy=src_data_rank is not None and mesh.size() > 1)
        for group in mesh.get_all_groups() if src_data_rank is not None else ():
            distributed.broadcast(whole, group=group, group_src=src_data_rank)
    made = DTensor(own_part(whole, mesh, spec.placements), spec, whole.shape, None)
    return made.requires_grad_(tensor.requires_grad)


def distribute_module(
    module: nn.Module,
    device_mesh: DeviceMesh | None = None,
    partition_fn: Callable[[str, nn.Module, DeviceMesh], None] | None = None,
    input_fn: Callable[[nn.Module, Any, DeviceMesh], Any] | None = None,
    output_fn: Callable[[nn.Module, Any, DeviceMesh], Any] | None = None,
) -> nn.Module:
    """The parameters and buffers that `partition_fn` leaves plain are replicated."""
    mesh = device_mesh or _mesh_resources.get_current_mesh()
    for name, part in module.named_modules():
        if partition_fn is not None:
            partition_fn(name, part, mesh)
        for key, param in part._parameters.items():
            if param is not None and not isinstance(param, DTensor):
                part.register_parameter(key, nn.Parameter(distribute_tensor(param.data, mesh), param.requires_grad))
        for key, buffer in part._buffers.items():
            if buffer is not None and not isinstance(buffer, DTensor):
                part._buffers[key] = distribute_tensor(buffer, mesh)
    if input_fn is not None:
        module.register_forward_pre_hook(lambda own, inputs: input_fn(own, inputs, mesh))
    if output_fn is not None:
        module.register_forward_hook(lambda own, inputs, outputs: output_fn(own, outputs, mesh))
    return module


def empty(
    *size: Any,
    dtype: torch.dtype | None = None,
    layout: Any = torch.strided,
    requires_grad: bool = False,
    device_mesh: DeviceMesh | None = None,
    placements: Sequence[Placement] | None = None,
) -> Any:
    mesh, shape = device_mesh or _mesh_resources.get_current_mesh(), torch.empty(*size, device="meta").shape
    spec = DTensorSpec(mesh, _utils.checked(placements, mesh, len(shape)))
    local_shape = _utils.local_shape(shape, mesh, spec.placements)
    local = torch.empty(local_shape, dtype=dtype, layout=layout, device=mesh.device_type)
    return DTensor(local, spec, shape, None).requires_grad_(requires_grad)


def _filled_by(fill: Callable[[Tensor], Tensor]) -> Callable[..., Any]:
    def factory(*size: Any, requires_grad: bool = False, **options: Any) -> Any:
        return fill(empty(*size, **options)).requires_grad_(requires_grad)

    return factory


def full(size: Sequence[int], fill_value: Any, *, dtype: torch.dtype | None = None, **options: Any) -> Any:
    dtype = dtype or torch.full((), fill_value, device="meta").dtype
    return _filled_by(lambda blank: blank.fill_(fill_value))(size, dtype=dtype, **options)


zeros = _filled_by(lambda blank: blank.zero_())
ones = _filled_by(lambda blank: blank.fill_(1))
rand = _filled_by(lambda blank: blank.uniform_())
randn = _filled_by(lambda blank: blank.normal_())
