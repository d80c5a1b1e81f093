"""The parameters of one call of `fully_shard`, which are gathered together and whose gradients are reduced together."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp._parameter import ShardedParameter
from torch.distributed.fsdp._policies import MixedPrecisionPolicy

Finish = Callable[[], None]


def _slots(message: Tensor, params: Sequence[ShardedParameter]) -> Any:
    return zip(params, message.split([param.slot_size for param in params], -1))


class ParameterGroup:
    """Messages are in host memory, where the transport needs them."""

    def __init__(self, params: list[ShardedParameter], mesh: DeviceMesh, policy: MixedPrecisionPolicy) -> None:
        self.params, self.mesh, self.policy, self.device = params, mesh, policy, mesh._device()
        self.is_whole = False
        self.requires_gradient_sync = self.requires_all_reduce = True
        self.divisor: float = mesh.size()
        self.all_reduce_hook: Callable[[Tensor], None] | None = None
        self._arriving: list[Finish] | None = None
        self._held_back: Tensor | None = None  # reduced among the shards, and not yet among the replicas

    def _dtype_of(self, param: ShardedParameter) -> torch.dtype:
        return (self.policy.param_dtype if param.sharded.is_floating_point() else None) or param.sharded.dtype

    @torch.no_grad()
    def prefetch(self) -> None:
        if self.is_whole or self._arriving is not None:
            return
        by_dtype = defaultdict(list)
        for param in self.params:
            param.refresh()
            by_dtype[self._dtype_of(param)].append(param)
        self._arriving = [self._gather(params, dtype) for dtype, params in by_dtype.items()]

    def _gather(self, params: list[ShardedParameter], dtype: torch.dtype) -> Finish:
        group = self.mesh.get_group(-1)
        message = torch.empty(group.size(), sum(param.slot_size for param in params), dtype=dtype, device="cpu")
        for param, slot in _slots(message[group.rank()], params):
            param.in_slot(slot, param.sharded._local_tensor).copy_(param.sharded._local_tensor)
        work = distributed.all_gather_single(message, message[group.rank()], group, async_op=True)

        def finish() -> None:
            work.wait()
            for param, slots in _slots(message.to(self.device), params):
                param.fill(slots, self.device)

        return finish

    @torch.no_grad()
    def unshard(self) -> None:
        self.prefetch()
        arriving, self._arriving = self._arriving, None
        for finish in arriving or ():
            finish()
        self.is_whole = True

    def reshard(self) -> None:
        """Also drops what was prefetched, since the shards may change before it is wanted."""
        for param in self.params if self.is_whole else ():
            param.free()
        self.is_whole, self._arriving = False, None

    def has_gradients(self) -> bool:
        return any(param.whole is not None and param.whole.grad is not None for param in self.params)

    @torch.no_grad()
    def begin_reduction(self) -> Finish | None:
        """Every trained parameter is sent, with a count of its users, so the ranks need not have used the same ones."""
        trained = [param for param in self.params if param.sharded.requires_grad]
        for param in trained:
            param.take_gradient(self.policy.reduce_dtype)
        if not trained or not self.requires_gradient_sync:
            return None
        dtype = self.policy.reduce_dtype or functools.reduce(torch.promote_types, map(self._dtype_of, trained))
        group, size = self.mesh.get_group(-1), sum(param.slot_size for param in trained)
        message = torch.zeros(group.size(), size + len(trained), dtype=dtype, device=self.device)
        message[:, size:] = torch.tensor([param.unreduced is not None for param in trained], device=self.device)
        for param, slots in _slots(message[:, :size], trained):
            for shard, slot in () if param.unreduced is None else param.shards_in(param.unreduced, slots):
                slot.copy_(shard / self.divisor)  # first, so that a sum in half precision stays in range
            param.unreduced = None
        own = torch.empty(size + len(trained), dtype=dtype, device="cpu")
        work = distributed.reduce_scatter_single(own, message, group=group, async_op=True)
        return lambda: self._finish_reduction(work, own, trained)

    @torch.no_grad()
    def _finish_reduction(self, work: Any, own: Tensor, trained: list[ShardedParameter]) -> None:
        work.wait()
        if self.mesh.ndim == 2:
            own, self._held_back = own if self._held_back is None else own.add_(self._held_back), None
            if not self.requires_all_reduce:
                self._held_back = own
                return
            distributed.all_reduce(own, group=self.mesh.get_group(0))
        values, users = own[: -len(trained)], own[-len(trained) :].tolist()
        if self.all_reduce_hook is not None:
            self.all_reduce_hook(values := values.to(self.device))
        for (param, slot), count in zip(_slots(values, trained), users):
            if count:
                param.add_gradient(slot)
