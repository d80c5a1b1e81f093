"""Collectives that return their result, and have gradients. A result is complete when it is returned."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import _differentiable, _operators  # noqa: F401
from torch.distributed._collectives import ReduceOp, _exchange, _only_at
from torch.distributed._groups import ProcessGroup, _resolve_process_group, resolve, shared_group
from torch.distributed.device_mesh import DeviceMesh


class AsyncCollectiveTensor(Tensor):
    """Programs test results for this class. None is of it."""


def _group(group: Any) -> ProcessGroup:
    if isinstance(group, DeviceMesh):
        return group.get_group()
    if isinstance(group, tuple) and isinstance(group[0], DeviceMesh):
        return group[0].get_group(group[1])
    if isinstance(group, str):
        return _resolve_process_group(group)
    if isinstance(group, list):
        lists = group if isinstance(group[0], list) else [group]
        return shared_group(next(ranks for ranks in lists if resolve(None).rank() in ranks))
    return resolve(group)


def _reduction(name: str) -> ReduceOp:
    if name.upper() not in ReduceOp.__members__:
        raise ValueError(f"There is no reduction named {name!r}")
    return ReduceOp[name.upper()]


def wait_tensor(tensor: Tensor) -> Tensor:
    return tensor


# In these functions `tag` only names the group for PyTorch's compiler.


def broadcast(self: Tensor, src: int, group: Any, tag: str = "") -> Tensor:
    return _differentiable.copied_from(self, src, _group(group))


def all_reduce(self: Tensor, reduceOp: str, group: Any, tag: str = "") -> Tensor:
    return _differentiable.reduced(self, _reduction(reduceOp), _group(group))


def all_gather_single(self: Tensor, gather_dim: int, group: Any, tag: str = "") -> Tensor:
    parts, dim = _differentiable.stacked(torch.atleast_1d(self), _group(group)), range(self.ndim or 1)[gather_dim]
    return parts.movedim(0, dim).flatten(dim, dim + 1).contiguous()


def reduce_scatter_single(self: Tensor, reduceOp: str, scatter_dim: int, group: Any, tag: str = "") -> Tensor:
    members, dim = _group(group), range(self.ndim)[scatter_dim]
    if self.shape[dim] % members.size():
        raise AssertionError(f"A dimension of {self.shape[dim]} cannot be shared evenly by {members.size()} ranks")
    rows = self.unflatten(dim, (members.size(), self.shape[dim] // members.size())).movedim(dim, 0)
    return _differentiable.own_row(rows, _reduction(reduceOp), members)


def all_to_all_single(
    self: Tensor,
    output_split_sizes: Sequence[int] | None,
    input_split_sizes: Sequence[int] | None,
    group: Any,
    tag: str = "",
) -> Tensor:
    return _differentiable.exchanged(self, output_split_sizes, input_split_sizes, _group(group))


def permute_tensor(self: Tensor, src_dst: Sequence[int], group: Any, tag: str = "") -> Tensor:
    """Rank `r` sends its tensor to rank `src_dst[r]`."""
    members, ranks = _group(group), range(len(src_dst))
    if sorted(src_dst) != list(range(members.size())):
        raise ValueError(f"src_dst must list each of the {members.size()} ranks once, unlike {src_dst}")
    sources = [list(src_dst).index(rank) for rank in ranks]

    def passed_on(own: Tensor) -> Tensor:
        incoming = _only_at(sources[members.rank()], result := own.new_empty(own.shape), members)
        _exchange("permute_tensor", incoming, _only_at(src_dst[members.rank()], own, members), members).wait()
        return result

    return _differentiable.with_gradient(self, passed_on, lambda grad: permute_tensor(grad, sources, members))


def all_reduce_coalesced(self: Sequence[Tensor], reduceOp: str, group: Any, tag: str = "") -> list[Tensor]:
    return [all_reduce(tensor, reduceOp, group) for tensor in self]


def all_gather_single_coalesced(self: Sequence[Tensor], group: Any, tag: str = "") -> list[Tensor]:
    return [all_gather_single(tensor, 0, group) for tensor in self]


def reduce_scatter_single_coalesced(
    inputs: Sequence[Tensor], reduceOp: str, scatter_dim: Sequence[int], group: Any, tag: str = ""
) -> list[Tensor]:
    return [reduce_scatter_single(each, reduceOp, dim, group) for each, dim in zip(inputs, scatter_dim, strict=True)]


all_gather_tensor = all_gather_tensor_autograd = all_gather_single_autograd = all_gather_single
reduce_scatter_tensor = reduce_scatter_tensor_autograd = reduce_scatter_single_autograd = reduce_scatter_single
all_to_all_single_autograd = all_to_all_single
all_gather_into_tensor_coalesced = all_gather_single_coalesced
reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
