"""`DTensor`, and the differentiable steps into it, out of it and between its placements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed
from torch.distributed._differentiable import with_gradient
from torch.distributed.device_mesh import DeviceMesh, _mesh_resources
from torch.distributed.tensor import _utils
from torch.distributed.tensor._redistribute import moved
from torch.distributed.tensor._utils import SHARDS, Placements
from torch.distributed.tensor.placement_types import Partial, Placement, Replicate, Shard, _StridedShard


class DTensorSpec(NamedTuple):
    mesh: DeviceMesh
    placements: Placements


class DTensor(Tensor):
    """It has the shape and strides of the whole tensor, and holds this rank's part. `_dispatch` computes its ops."""

    __module__ = "torch.distributed.tensor"
    _local_tensor: Tensor
    _spec: DTensorSpec
    _gathered_from: tuple[DTensor, DTensor] | None = None
    """Of a view that shards could not express: the tensor that was viewed, and the copy that this is a view of."""

    def __new__(cls, local: Tensor, spec: DTensorSpec, shape: Sequence[int], stride: Sequence[int] | None) -> DTensor:
        made = Tensor._make_wrapper_subclass(cls, shape, stride, dtype=local.dtype, device=local.device)
        made._local_tensor, made._spec = local, spec
        return made

    @property
    def device_mesh(self) -> DeviceMesh:
        return self._spec.mesh

    @property
    def placements(self) -> Placements:
        return self._spec.placements

    @staticmethod
    def from_local(
        local_tensor: Tensor,
        device_mesh: DeviceMesh | None = None,
        placements: Sequence[Placement] | None = None,
        *,
        run_check: bool = False,
        shape: Sequence[int] | None = None,
        stride: Sequence[int] | None = None,
        grad_placements: Sequence[Placement] | None = None,
    ) -> Any:
        """Without a `shape`, all shards are taken to be as large as this one."""
        if isinstance(local_tensor, DTensor):
            raise RuntimeError("from_local takes a plain tensor, and this is a DTensor already")
        if (shape is None) != (stride is None):
            raise RuntimeError("Pass both shape and stride, or neither")
        mesh = device_mesh or _mesh_resources.get_current_mesh()
        spec = DTensorSpec(mesh, _utils.checked(placements, mesh, local_tensor.ndim))
        back = _utils.checked(grad_placements or _utils.reduced(spec.placements), mesh, local_tensor.ndim)
        if shape is None:
            shape, stride = _evenly_sharded(local_tensor, spec)
        elif (expected := _utils.local_shape(shape, mesh, spec.placements)) != tuple(local_tensor.shape):
            raise RuntimeError(f"Of a tensor of {tuple(shape)}, this rank has {expected}, not {local_tensor.shape}")

        def wrapped(local: Tensor) -> Tensor:
            local = (
                local.detach() if local.is_meta or local.device.type == mesh.device_type else local.to(mesh._device())
            )
            if run_check:
                _synchronize(local, spec)
            return DTensor(local, spec, shape, stride)

        def unwrapped(grad: Any) -> Tensor:
            grad = as_dtensor(grad, mesh)
            # A partial gradient of partial values is left for the program to reduce, as in PyTorch.
            kept = [not grad_placements and a.is_partial() and a == b for a, b in zip(spec.placements, grad.placements)]
            wanted = [own if keep else other for keep, own, other in zip(kept, grad.placements, back)]
            return _redistributed(grad, tuple(wanted)).to_local()

        return with_gradient(local_tensor, wrapped, unwrapped)

    def to_local(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        if not torch.is_grad_enabled() or not self.requires_grad:
            return self._local_tensor
        mesh, shape, stride = self.device_mesh, self.shape, self.stride()
        back = _utils.checked(grad_placements or _utils.reduced(self.placements), mesh, self.ndim)
        return with_gradient(
            self,
            lambda own: own._local_tensor.detach(),
            lambda grad: DTensor.from_local(grad, mesh, back, shape=shape, stride=_strides_like(grad, shape, stride)),
        )

    def redistribute(
        self,
        device_mesh: DeviceMesh | None = None,
        placements: Sequence[Placement] | None = None,
        *,
        async_op: bool = False,
        forward_dtype: torch.dtype | None = None,
        backward_dtype: torch.dtype | None = None,
    ) -> DTensor:
        """The result is complete when it is returned, whatever `async_op` says."""
        if placements is None:
            raise RuntimeError("redistribute needs placements")
        if device_mesh is not None and device_mesh != self.device_mesh:
            raise NotImplementedError("A DTensor cannot be redistributed to another mesh")
        return _redistributed(
            self, _utils.checked(placements, self.device_mesh, self.ndim), forward_dtype, backward_dtype
        )

    def full_tensor(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        return _redistributed(self, (Replicate(),) * self.device_mesh.ndim).to_local(grad_placements=grad_placements)

    def _local_as(self, placements: Placements) -> Tensor:
        return moved(self._local_tensor, self.shape, self.device_mesh, self.placements, placements)

    def _holding(self, local: Tensor) -> DTensor:
        """A tensor of this one's shape and placements."""
        return DTensor(local, self._spec, self.shape, _strides_like(local, self.shape, self.stride()))

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["_local_tensor"], self._spec

    @staticmethod
    def __tensor_unflatten__(inner_tensors: dict[str, Tensor], spec: Any, outer_size: Any, outer_stride: Any) -> Any:
        return DTensor(inner_tensors["_local_tensor"], spec, outer_size, outer_stride)

    def __repr__(self) -> str:
        return (
            f"DTensor(local_tensor={self._local_tensor}, device_mesh={self.device_mesh}, placements={self.placements})"
        )


def as_dtensor(tensor: Tensor, mesh: DeviceMesh) -> DTensor:
    """A plain tensor counts as a replica."""
    return tensor if isinstance(tensor, DTensor) else DTensor.from_local(tensor, mesh)


def _strides_like(local: Tensor, shape: Sequence[int], otherwise: Sequence[int]) -> Sequence[int]:
    return torch.empty(shape, device="meta").stride() if local.is_contiguous() else otherwise


def _evenly_sharded(local: Tensor, spec: DTensorSpec) -> tuple[Sequence[int], Sequence[int]]:
    shape = list(local.shape)
    for placement, ranks in zip(spec.placements, spec.mesh.shape):
        if isinstance(placement, SHARDS):
            shape[placement.dim] *= ranks
    order = sorted(range(local.ndim), key=lambda dim: 0 if local.is_contiguous() else -local.stride(dim))
    in_order = torch.empty([shape[dim] for dim in order], device="meta").stride()
    return shape, [in_order[order.index(dim)] for dim in range(local.ndim)]


def _synchronize(local: Tensor, spec: DTensorSpec) -> None:
    """Check that the ranks' tensors are of one kind, and give replicas the first rank's values."""
    for placement, group in zip(spec.placements, spec.mesh.get_all_groups()):
        group._worker.collective(f"from_local on {local.ndim} dimensions of {local.dtype}", lambda notes: None).wait()
        if placement.is_replicate():
            distributed.broadcast(local, group=group, group_src=0)


def _redistributed(tensor: Any, target: Placements, forward_dtype: Any = None, backward_dtype: Any = None) -> Any:
    mesh, source = tensor._spec

    def forward(own: Any) -> Tensor:
        own = own.to(forward_dtype or own.dtype)
        local = own._local_as(target)
        return DTensor(local, DTensorSpec(mesh, target), own.shape, _strides_like(local, own.shape, own.stride()))

    def backward(grad: Any) -> Tensor:
        return _redistributed(as_dtensor(grad, mesh), _utils.reduced(source), backward_dtype)

    return with_gradient(tensor, forward, backward)


torch.serialization.add_safe_globals([DTensor, DTensorSpec, DeviceMesh, Shard, _StridedShard, Replicate, Partial])
