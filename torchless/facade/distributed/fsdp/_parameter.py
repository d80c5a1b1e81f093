"""One parameter in its two forms: the shard that the optimizer sees, and the whole that the module computes with."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor._api import DTensorSpec, as_dtensor
from torch.distributed.tensor._redistribute import shard_of
from torch.distributed.tensor._utils import SHARDS, local_shape
from torch.distributed.tensor.placement_types import _StridedShard


def _sharded_spec(mesh: DeviceMesh, dim: int, inner: DTensorSpec | None) -> DTensorSpec:
    """`inner` is how tensor parallelism has cut the parameter already."""
    replicas = (Replicate(),) * (mesh.ndim - 1)
    if inner is None:
        return DTensorSpec(mesh, (*replicas, Shard(dim)))
    blocks = 1
    for placement, ranks in zip(inner.placements, inner.mesh.shape):
        blocks *= ranks if isinstance(placement, SHARDS) and placement.dim == dim else 1
    own = Shard(dim) if blocks == 1 else _StridedShard(dim, blocks)
    return DTensorSpec(DeviceMesh._concatenate([mesh, inner.mesh]), (*replicas, own, *inner.placements))


class ShardedParameter:
    """Backward holds views of the whole, so that keeps its storage, which is emptied and filled again."""

    def __init__(
        self, param: Any, owners: list[tuple[nn.Module, str]], mesh: DeviceMesh, dim: int, home: torch.device
    ) -> None:
        if not param.ndim:
            raise ValueError(f"fully_shard cannot cut {owners[0][1]!r}, which is a scalar. Give it one dimension")
        self._owners, self._placement, self._ranks = owners, Shard(range(param.ndim)[dim]), mesh.shape[-1]
        self._inner = param._spec if isinstance(param, DTensor) else None
        self._spec = _sharded_spec(mesh, self._placement.dim, self._inner)
        whole = _local(param.detach())
        self._shape, self._whole_shape = param.shape, whole.shape
        self.slot_size = shard_of(whole, self._placement, self._ranks, 0).numel()  # the first shard is the largest
        own = shard_of(whole, self._placement, self._ranks, mesh._place()[-1])
        if own.shape != local_shape(param.shape, *self._spec):
            raise NotImplementedError(f"{owners[0][1]!r}, of {param.shape}, cannot be cut twice in one dimension")
        own = own.to("meta" if own.is_meta else home, copy=True, memory_format=torch.contiguous_format)
        self.sharded: Any = nn.Parameter(DTensor(own, self._spec, param.shape, None), param.requires_grad)
        if getattr(earlier := vars(param).get("_sharded_as"), "_spec", None) == self._spec:
            self.sharded = earlier  # it is tied to a parameter of a module that was sharded before
        param._sharded_as = self.sharded
        self.whole: Any = None
        self.unreduced: Tensor | None = None  # the gradient of passes that did not synchronise
        self.show(self.sharded)

    def show(self, param: Any) -> None:
        for module, name in self._owners:
            module._parameters[name] = param

    def refresh(self) -> None:
        """Loading, tying or moving may have put another tensor in the shard's place."""
        module, name = self._owners[0]
        current: Any = module._parameters[name]
        if getattr(current, "_spec", None) != self._spec or current.shape != self._shape:
            raise RuntimeError(f"The shard {name!r} of {type(module).__name__} was replaced by another kind of tensor")
        if current.is_meta:
            raise RuntimeError(f"The parameter {name!r} is still on the meta device. Call to_empty() and initialise it")
        self.sharded = current

    def shards_in(self, whole: Tensor, slots: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Matching views of a whole tensor and of a message's slots for it, which have a row for each rank."""
        dim = self._placement.dim
        if whole.shape[dim] % self._ranks == 0:
            stacked = whole.unflatten(dim, (self._ranks, whole.shape[dim] // self._ranks)).movedim(dim, 0)
            yield stacked, slots.view(stacked.shape)
            return
        for rank in range(self._ranks):
            shard = shard_of(whole, self._placement, self._ranks, rank)
            yield shard, self.in_slot(slots[rank], shard)

    @staticmethod
    def in_slot(slot: Tensor, like: Tensor) -> Tensor:
        return slot[: like.numel()].view(like.shape)

    def fill(self, slots: Tensor, device: torch.device) -> None:
        if self.whole is None or (self.whole.dtype, self.whole.device) != (slots.dtype, device):
            with torch.inference_mode(False):
                local = torch.empty(self._whole_shape, dtype=slots.dtype, device=device)
                whole = local if self._inner is None else DTensor(local, self._inner, self._shape, None)
                self.whole = nn.Parameter(whole, requires_grad=False)
        values = _local(self.whole).data
        values.untyped_storage().resize_(values.nbytes)
        for shard, slot in self.shards_in(values, slots):
            shard.copy_(slot)
        self.show(self.whole.requires_grad_(self.sharded.requires_grad))

    def free(self) -> None:
        self.show(self.sharded)
        _local(self.whole).untyped_storage().resize_(0)

    def take_gradient(self, dtype: torch.dtype | None) -> None:
        """Move the whole's gradient to `unreduced`."""
        if self.whole is not None and (grad := self.whole.grad) is not None:
            if self._inner is not None:
                grad = as_dtensor(grad, self._inner.mesh)._local_as(self._inner.placements)
            self.unreduced = grad.to(dtype or grad.dtype) if self.unreduced is None else self.unreduced.add_(grad)
            self.whole.grad = None

    def add_gradient(self, slot: Tensor) -> None:
        own = self.sharded._local_tensor
        grad = self.in_slot(slot, own).to(own.device, own.dtype, copy=self.sharded.grad is None)
        if self.sharded.grad is None:
            self.sharded.grad = DTensor(grad, self._spec, self._shape, None)
        else:
            self.sharded.grad._local_tensor.add_(grad)
        for hook in list(self.sharded._attached.after_accumulation.values()):
            hook(self.sharded)


def _local(tensor: Any) -> Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor
