"""Collectives that return a new tensor. The gradient of each is another collective."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed._collectives import ReduceOp
from torch.distributed._groups import Group, resolve
from torchless.errors import UnsupportedError

Map = Callable[[Tensor], Tensor]


class _Mapped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, function: Map, gradient: Map) -> Tensor:
        ctx.gradient = gradient
        return function(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.gradient(grad), None, None


def with_gradient(tensor: Tensor, function: Map, gradient: Map) -> Tensor:
    tracked = torch.is_grad_enabled() and tensor.requires_grad
    return _Mapped.apply(tensor, function, gradient) if tracked else function(tensor)


def _filled(result: Tensor, collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor:
    collective(result, *args, **kwargs)
    return result


def _linear(op: ReduceOp) -> ReduceOp:
    if op not in (ReduceOp.SUM, ReduceOp.AVG):
        raise UnsupportedError(f"the gradient of a reduction is not supported for {op}: use SUM or AVG")
    return op


def reduced(tensor: Tensor, op: ReduceOp, group: Group) -> Tensor:
    return with_gradient(
        tensor,
        lambda own: _filled(own.clone(memory_format=torch.contiguous_format), distributed.all_reduce, op, group),
        lambda grad: reduced(grad, _linear(op), group),
    )


def stacked(tensor: Tensor, group: Group) -> Tensor:
    """Every rank's, along a new first dimension."""
    shape = (resolve(group).size(), *tensor.shape)
    return with_gradient(
        tensor,
        lambda own: _filled(own.new_empty(shape), distributed.all_gather_single, own, group),
        lambda grad: own_row(grad, ReduceOp.SUM, group),
    )


def own_row(rows: Tensor, op: ReduceOp, group: Group) -> Tensor:
    """Of the reduction of tensors that have a row for each rank."""
    return with_gradient(
        rows,
        lambda own: _filled(own.new_empty(own.shape[1:]), distributed.reduce_scatter_single, own, op, group),
        lambda grad: stacked(grad if _linear(op) is ReduceOp.SUM else grad / len(rows), group),
    )


def exchanged(tensor: Tensor, incoming: Sequence[int] | None, outgoing: Sequence[int] | None, group: Group) -> Tensor:
    """All to all, by rows. None stands for equal shares."""
    shape = (sum(incoming) if incoming else len(tensor), *tensor.shape[1:])
    return with_gradient(
        tensor,
        lambda own: _filled(own.new_empty(shape), distributed.all_to_all_single, own, incoming, outgoing, group),
        lambda grad: exchanged(grad, outgoing, incoming, group),
    )


def copied_from(tensor: Tensor, root: int, group: Group) -> Tensor:
    """`root` is a rank of the group."""
    return with_gradient(
        tensor,
        lambda own: _filled(own.clone(), distributed.broadcast, group=group, group_src=root),
        lambda grad: reduced(grad, ReduceOp.SUM, group) * (resolve(group).rank() == root),
    )
