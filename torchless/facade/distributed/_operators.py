"""The collectives in `torch.ops` that tensor subclasses name, to say how they travel between ranks."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import _differentiable
from torch.distributed._groups import _resolve_process_group, shared_group


def _gathered(input: Tensor, group: Any, group_size: int) -> Tensor:
    if group.size() != group_size:
        raise RuntimeError(f"The group has {group.size()} ranks, not {group_size}")
    return _differentiable.stacked(torch.atleast_1d(input), group).flatten(0, 1)


def _scatter(
    outputs: list[Tensor], inputs: list[list[Tensor]], group: Any, root: int, is_async: bool, timeout: int
) -> tuple[list[Tensor], Any]:
    if timeout >= 0:
        raise NotImplementedError("c10d::scatter_ has the timeout of its group. Pass -1")
    parts = inputs[0] if inputs else None
    return outputs, torch.distributed.scatter(outputs[0], parts, group=group, group_src=root, async_op=is_async)


_KERNELS = {
    "_c10d_functional::all_gather_into_tensor(Tensor input, int group_size, str group_name) -> Tensor": (
        lambda input, size, name: _gathered(input, _resolve_process_group(name), size)
    ),
    "c10d_functional::all_gather_into_tensor(Tensor shard, str tag, int[] ranks, int group_size) -> Tensor": (
        lambda shard, tag, ranks, size: _gathered(shard, shared_group(ranks), size)
    ),
    "_c10d_functional::wait_tensor(Tensor tensor) -> Tensor": lambda tensor: tensor,
    "c10d_functional::wait_tensor(Tensor self) -> Tensor": lambda tensor: tensor,
    "_c10d_functional::_wrap_tensor_autograd(Tensor input) -> Tensor": lambda tensor: tensor,
    "c10d::scatter_(Tensor[] output_tensors, Tensor[][] input_tensors, Any process_group, int root_rank, "
    "bool async_op=True, int timeout=-1) -> (Tensor[], Any)": _scatter,
}
for _schema, _kernel in _KERNELS.items():
    _name, _, _rest = _schema.partition("(")
    torch.library.define(_name, f"({_rest}")
    torch.library.impl(_name, "default", _kernel)
