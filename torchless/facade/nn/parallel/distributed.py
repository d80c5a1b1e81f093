"""A copy of the model on every rank, kept equal by averaging gradients."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn.modules.module import Module
from torch.nn.parallel.data_parallel import _moved
from torchless.core.tensor.thread_state import mode
from torchless.errors import UnsupportedError


def _in_buckets(tensors: Iterable[Tensor], capacity: float) -> Iterator[list[Tensor]]:
    """Groups of tensors of one dtype and device, each sent as one message of about `capacity` bytes."""
    filling: dict[Any, tuple[list[Tensor], int]] = {}
    for tensor in tensors:
        bucket, size = filling.pop((tensor.dtype, tensor.device), ([], 0))
        bucket.append(tensor)
        size += tensor.numel() * tensor.element_size()
        if size >= capacity:
            yield bucket
        else:
            filling[tensor.dtype, tensor.device] = bucket, size
    yield from (bucket for bucket, _ in filling.values())


class DistributedDataParallel(Module):
    """Gradients are averaged in buckets when a backward pass ends.

    `gradient_as_bucket_view` and `check_reduction` change no result in PyTorch, and have no effect here.
    """

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[Any] | None = None,
        output_device: Any = None,
        dim: int = 0,
        broadcast_buffers: bool | None = None,
        init_sync: bool = True,
        process_group: Any = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
    ) -> None:
        super().__init__()
        if device_ids is not None and len(device_ids) > 1:
            raise ValueError("device_ids can only be None or contain a single element.")
        self.module, self.dim, self.output_device = module, dim, output_device
        self.process_group = distributed.distributed_c10d._resolve(process_group)
        self.broadcast_buffers = broadcast_buffers is not False
        self.find_unused_parameters, self.static_graph = find_unused_parameters, static_graph
        self.bucket_bytes_cap = (25 if bucket_cap_mb is None else bucket_cap_mb) * 2**20
        self.parameters_to_ignore = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
        self.require_backward_grad_sync = self.require_forward_param_sync = True
        shared = self._shared(module.named_parameters())
        self._trained = [param for param in shared if param.requires_grad]
        if not self._trained:
            raise RuntimeError("DistributedDataParallel is not needed when no parameter requires a gradient.")
        self.device = self._trained[0].device
        self.device_ids = list(device_ids) if device_ids and self.device.type != "cpu" else None
        self._average_next_backward = False
        self._reached: set[int] = set()  # positions in `_trained` that got a gradient since the last average
        if init_sync:
            self._require_same_shapes(shared)
            self._copy_from_first_rank(shared + self._synced_buffers())
        self._watch_gradients()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._watch_gradients()

    def _shared(self, named: Iterable[tuple[str, Any]]) -> list[Tensor]:
        return [tensor for name, tensor in named if name not in self.parameters_to_ignore]

    def _synced_buffers(self) -> list[Tensor]:
        return self._shared(self.module.named_buffers()) if self.broadcast_buffers else []

    def _require_same_shapes(self, params: list[Tensor]) -> None:
        shapes: list[Any] = []
        distributed.all_gather_object(shapes, [(tuple(p.shape), p.requires_grad) for p in params], self.process_group)
        if any(other != shapes[0] for other in shapes):
            raise RuntimeError(
                "DDP expects same model across all ranks, but their parameters differ in number or shape."
            )

    @torch.no_grad()
    def _in_messages(self, tensors: Iterable[Tensor], collective: Any) -> None:
        for bucket in _in_buckets(tensors, self.bucket_bytes_cap):
            message = torch.empty(sum(tensor.numel() for tensor in bucket), dtype=bucket[0].dtype, device="cpu")
            slots = message.split([tensor.numel() for tensor in bucket])
            for slot, tensor in zip(slots, bucket, strict=True):
                slot.view(tensor.shape).copy_(tensor)
            collective(message)
            for slot, tensor in zip(slots, bucket, strict=True):
                tensor.data.copy_(slot.view(tensor.shape))

    def _copy_from_first_rank(self, tensors: list[Tensor]) -> None:
        self._in_messages(
            tensors, lambda message: distributed.broadcast(message, group=self.process_group, group_src=0)
        )

    def _watch_gradients(self) -> None:
        wrapper = weakref.ref(self)  # so that dropping the wrapper leaves a plain model
        for position, param in enumerate(self._trained):

            def arrived(_: Tensor, position: int = position) -> None:
                if (alive := wrapper()) is not None:
                    alive._gradient_arrived(position)

            param.register_post_accumulate_grad_hook(arrived)

    def _gradient_arrived(self, position: int) -> None:
        self._reached.add(position)
        if self._average_next_backward:
            self._average_next_backward = False
            # The outermost pass, since reentrant checkpoints run passes of their own.
            mode.passes[0].callbacks.append(self._average_gradients)

    def _average_gradients(self) -> None:
        reached, self._reached = self._reached, set()
        users = torch.tensor(
            [position in reached for position in range(len(self._trained))], dtype=torch.int32, device="cpu"
        )
        distributed.all_reduce(users, group=self.process_group)
        counts = users.tolist()
        if min(counts) < self.process_group.size() and not (self.find_unused_parameters or self.static_graph):
            raise RuntimeError(
                "Some parameters were not used in producing loss. "
                "Pass find_unused_parameters=True to DistributedDataParallel if that is intended."
            )
        used = [param for param, count in zip(self._trained, counts, strict=True) if count]
        for param in used:
            if param.grad is None:
                param.grad = torch.zeros_like(param)
        average = distributed.ReduceOp.AVG
        self._in_messages(
            (p.grad for p in used), lambda message: distributed.all_reduce(message, average, self.process_group)
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.require_forward_param_sync:
            self._copy_from_first_rank(self._synced_buffers())
        self.require_forward_param_sync = torch.is_grad_enabled() and self.require_backward_grad_sync
        self._average_next_backward |= self.require_forward_param_sync
        if self.device_ids:
            args, kwargs = _moved((args, kwargs), self.device_ids[0])
        return self.module(*args, **kwargs)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Forward passes in here leave their gradients to accumulate locally, until the first pass outside."""
        outer, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = outer

    @property
    def reducer(self) -> DistributedDataParallel:
        """PyTorch averages in an object of its own, whose `prepare_for_backward` accelerate calls."""
        return self

    def prepare_for_backward(self, outputs: Sequence[Tensor]) -> None:
        """Average after the next backward pass, even if its forward pass ran under `no_sync`."""
        self._average_next_backward = True

    def register_comm_hook(self, state: object, hook: object) -> None:
        raise UnsupportedError(
            "Communication hooks are not supported: gradients are always averaged in full. Remove the hook."
        )
