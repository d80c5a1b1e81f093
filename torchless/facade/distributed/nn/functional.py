"""Collectives that return their results. The gradient of each is another collective."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed._collectives import Group, ReduceOp
from torchless.errors import UnsupportedError


class _Exchange(torch.autograd.Function):
    """Runs `collective` on a copy of a tensor, with `gradient` as its backward pass."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, collective: Callable[[Tensor], Any], gradient: Any) -> Tensor:
        ctx.gradient = gradient
        collective(result := tensor.clone())
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.gradient(grad), None, None


def all_reduce(tensor: Tensor, op: ReduceOp = ReduceOp.SUM, group: Group = None) -> Tensor:
    def gradient(grad: Tensor) -> Tensor:
        if op not in (ReduceOp.SUM, ReduceOp.AVG):
            raise UnsupportedError(f"the gradient of all_reduce is not supported for {op}: use SUM or AVG")
        return all_reduce(grad, op, group)

    return _Exchange.apply(tensor, lambda copy: distributed.all_reduce(copy, op, group), gradient)


def broadcast(tensor: Tensor, src: int, group: Group = None) -> Tensor:
    def gradient(grad: Tensor) -> Tensor:
        total = all_reduce(grad, group=group)
        return total if distributed.get_rank() == src else torch.zeros_like(total)

    return _Exchange.apply(tensor, lambda copy: distributed.broadcast(copy, src, group), gradient)


def all_gather(tensor: Tensor, group: Group = None) -> tuple[Tensor, ...]:
    rank, size = distributed.get_rank(group), distributed.get_world_size(group)
    rows = torch.stack([tensor if other == rank else torch.zeros_like(tensor) for other in range(size)])
    return all_reduce(rows, group=group).unbind()


def reduce_scatter(
    output: Tensor, input_list: Sequence[Tensor], op: ReduceOp = ReduceOp.SUM, group: Group = None
) -> Tensor:
    result = all_reduce(torch.stack(list(input_list)), op, group)[distributed.get_rank(group)]
    output.data.copy_(result.detach())
    return result
