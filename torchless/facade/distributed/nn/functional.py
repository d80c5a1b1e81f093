"""Collectives that return their results, with gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor, distributed
from torch.distributed._collectives import ReduceOp
from torch.distributed._differentiable import copied_from, exchanged, own_row, reduced, stacked, with_gradient
from torch.distributed._groups import Group, get_group_rank


def _also_in(output: Tensor, result: Tensor) -> Tensor:
    output.data.copy_(result.detach())
    return result


def all_reduce(tensor: Tensor, op: ReduceOp = ReduceOp.SUM, group: Group = None) -> Tensor:
    return reduced(tensor, op, group)


def reduce(tensor: Tensor, dst: int, op: ReduceOp = ReduceOp.SUM, group: Group = None) -> Tensor:
    return with_gradient(tensor, lambda own: reduced(own, op, group), lambda grad: broadcast(grad, dst, group))


def broadcast(tensor: Tensor, src: int, group: Group = None) -> Tensor:
    return copied_from(tensor, get_group_rank(group, src), group)


def all_gather(tensor: Tensor, group: Group = None) -> tuple[Tensor, ...]:
    return stacked(tensor, group).unbind()


def gather(tensor: Tensor, dst: int = 0, group: Group = None) -> tuple[Tensor, ...]:
    """Zeros on the other ranks."""
    return stacked(tensor, group).where(torch.tensor(distributed.get_rank() == dst, device=tensor.device), 0).unbind()


def scatter(tensors: Sequence[Tensor], src: int = 0, group: Group = None) -> Tensor:
    return broadcast(torch.stack(list(tensors)), src, group)[distributed.get_rank(group)]


def reduce_scatter(
    output: Tensor, input_list: Sequence[Tensor], op: ReduceOp = ReduceOp.SUM, group: Group = None
) -> Tensor:
    return _also_in(output, own_row(torch.stack(list(input_list)), op, group))


def all_to_all(
    output_tensor_list: Sequence[Tensor], input_tensor_list: Sequence[Tensor], group: Group = None
) -> tuple[Tensor, ...]:
    incoming, outgoing = ([tensor.numel() for tensor in side] for side in (output_tensor_list, input_tensor_list))
    parts = exchanged(torch.cat([tensor.reshape(-1) for tensor in input_tensor_list]), incoming, outgoing, group)
    return tuple(
        _also_in(output, part.view_as(output)) for output, part in zip(output_tensor_list, parts.split(incoming))
    )


def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: Group = None,
) -> Tensor:
    return _also_in(output, exchanged(input, output_split_sizes, input_split_sizes, group))
