"""Collectives and messages. Tensors pass through host memory, and a collective has finished when it returns."""

from __future__ import annotations

import enum
import functools
import inspect
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np

import torch
from torch import Tensor
from torch.distributed.distributed_c10d import GroupMember, ProcessGroup, _resolve, get_global_rank, get_group_rank

Group = ProcessGroup | None

_NOTHING = np.empty(0, np.uint8)


class ReduceOp(enum.Enum):
    SUM, AVG, PRODUCT, MIN, MAX, BAND, BOR, BXOR = range(8)


ReduceOp.RedOpType = ReduceOp  # type: ignore[attr-defined]
_MPI_OPERATIONS = {ReduceOp.AVG: "SUM", ReduceOp.PRODUCT: "PROD"}
_SUMMED_AS = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.bool: torch.int32}


class Work:
    """The handle of an operation that may still be running."""

    def __init__(self, finish: Callable[[], int] | None = None) -> None:
        self._finish, self._peer = finish, -1

    def wait(self) -> bool:
        if self._finish is not None:
            self._peer, self._finish = self._finish(), None
        return True

    def is_completed(self) -> bool:
        return self.wait()


def _host_copy(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    # Always a copy: once numpy has seen a tensor's memory, ops on that tensor no longer fuse.
    return torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device="cpu").copy_(tensor.detach())


def _bytes_of(tensor: Tensor) -> np.ndarray:
    return _host_copy(tensor).view(-1).view(torch.uint8).numpy()


def _fill(tensor: Tensor, data: np.ndarray) -> None:
    expected = tensor.numel() * tensor.element_size()
    if data.size != expected:
        raise RuntimeError(f"Received {data.size} bytes for a tensor of {expected}: the ranks disagree on its size")
    if expected:
        tensor.data.copy_(torch.from_numpy(data.copy()).view(tensor.dtype).view(tensor.shape))


def _fill_each(tensors: Sequence[Tensor] | None, parts: Sequence[np.ndarray]) -> None:
    for tensor, part in zip(_one_per_rank(tensors, len(parts)), parts, strict=True):
        _fill(tensor, part)


def _one_per_rank(items: Sequence[Any] | None, size: int) -> Sequence[Any]:
    if items is None or len(items) != size:
        raise ValueError(f"Expected a list with one item for each of the {size} ranks")
    return items


def _pickled(value: Any) -> np.ndarray:
    return np.frombuffer(pickle.dumps(value), np.uint8)


def _place(group: Group, global_rank: int | None, group_rank: int | None) -> int:
    if group_rank is None:
        return get_group_rank(group, global_rank or 0)
    if global_rank is not None:
        raise ValueError("Can't specify both group_rank and global_rank")
    return group_rank


def _collective(function: Callable[..., None]) -> Callable[..., Work | None]:
    """Does nothing on the ranks outside `group`, and returns a handle if `async_op` asks for one."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Work | None:
        given = signature.bind(*args, **kwargs).arguments
        if given.get("group") == GroupMember.NON_GROUP_MEMBER:
            return None
        function(*args, **kwargs)
        return Work() if given.get("async_op") else None

    return run


def _reduced(tensor: Tensor, op: ReduceOp, group: Group) -> Tensor:
    members, values = _resolve(group), _host_copy(tensor, _SUMMED_AS.get(tensor.dtype))
    members._transport.all_reduce(values.view(-1).numpy(), _MPI_OPERATIONS.get(op, op.name))
    return values / members.size() if op is ReduceOp.AVG else values


def _to_all(data: np.ndarray, group: Group) -> list[np.ndarray]:
    return _resolve(group)._transport.exchange([data] * _resolve(group).size())


def _to_root(data: np.ndarray, root: int, group: Group) -> list[np.ndarray] | None:
    members = _resolve(group)
    parts = members._transport.exchange([data if rank == root else _NOTHING for rank in range(members.size())])
    return parts if members.rank() == root else None


def _from_root(items: Sequence[Any] | None, encode: Callable[[Any], np.ndarray], root: int, group: Group) -> np.ndarray:
    members = _resolve(group)
    parts = [_NOTHING] * members.size()
    if members.rank() == root:
        parts = [encode(item) for item in _one_per_rank(items, members.size())]
    return members._transport.exchange(parts)[root]


@_collective
def barrier(group: Group = None, async_op: bool = False, device_ids: Sequence[int] | None = None) -> None:
    _to_all(_NOTHING, group)


def monitored_barrier(group: Group = None, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
    """A barrier under the group's own timeout. Every wait here names a rank that has ended."""
    barrier(group)


@_collective
def broadcast(
    tensor: Tensor, src: int | None = None, group: Group = None, async_op: bool = False, group_src: int | None = None
) -> None:
    root, members, data = _place(group, src, group_src), _resolve(group), _bytes_of(tensor)
    members._transport.broadcast(data, root)
    if members.rank() != root:
        _fill(tensor, data)


@_collective
def all_reduce(tensor: Tensor, op: ReduceOp = ReduceOp.SUM, group: Group = None, async_op: bool = False) -> None:
    tensor.data.copy_(_reduced(tensor, op, group))


@_collective
def reduce(
    tensor: Tensor,
    dst: int | None = None,
    op: ReduceOp = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> None:
    result = _reduced(tensor, op, group)
    if _resolve(group).rank() == _place(group, dst, group_dst):
        tensor.data.copy_(result)


@_collective
def reduce_scatter_single(
    output: Tensor, input: Tensor, op: ReduceOp = ReduceOp.SUM, group: Group = None, async_op: bool = False
) -> None:
    output.data.copy_(_reduced(input, op, group).view(_resolve(group).size(), *output.shape)[_resolve(group).rank()])


def reduce_scatter(
    output: Tensor,
    input_list: Sequence[Tensor],
    op: ReduceOp = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    return reduce_scatter_single(output, torch.stack(list(input_list)), op, group, async_op)


@_collective
def all_gather(tensor_list: Sequence[Tensor], tensor: Tensor, group: Group = None, async_op: bool = False) -> None:
    _fill_each(tensor_list, _to_all(_bytes_of(tensor), group))


@_collective
def all_gather_single(output_tensor: Tensor, input_tensor: Tensor, group: Group = None, async_op: bool = False) -> None:
    _fill(output_tensor, np.concatenate(_to_all(_bytes_of(input_tensor), group)))


all_gather_into_tensor, reduce_scatter_tensor = all_gather_single, reduce_scatter_single


@_collective
def gather(
    tensor: Tensor,
    gather_list: Sequence[Tensor] | None = None,
    dst: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> None:
    if parts := _to_root(_bytes_of(tensor), _place(group, dst, group_dst), group):
        _fill_each(gather_list, parts)


@_collective
def scatter(
    tensor: Tensor,
    scatter_list: Sequence[Tensor] | None = None,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> None:
    _fill(tensor, _from_root(scatter_list, _bytes_of, _place(group, src, group_src), group))


@_collective
def all_to_all(
    output_tensor_list: Sequence[Tensor],
    input_tensor_list: Sequence[Tensor],
    group: Group = None,
    async_op: bool = False,
) -> None:
    outgoing = [_bytes_of(tensor) for tensor in _one_per_rank(input_tensor_list, _resolve(group).size())]
    _fill_each(output_tensor_list, _resolve(group)._transport.exchange(outgoing))


@_collective
def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: Group = None,
    async_op: bool = False,
) -> None:
    def parts(tensor: Tensor, sizes: Sequence[int] | None) -> Sequence[Tensor]:
        ranks = _resolve(group).size()
        return tensor.detach().split(list(sizes or [len(tensor) // ranks] * ranks))

    all_to_all(parts(output, output_split_sizes), parts(input, input_split_sizes), group)


@_collective
def all_gather_object(object_list: list[Any], obj: Any, group: Group = None) -> None:
    object_list[:] = [pickle.loads(part.data) for part in _to_all(_pickled(obj), group)]


@_collective
def gather_object(
    obj: Any,
    object_gather_list: list[Any] | None = None,
    dst: int | None = None,
    group: Group = None,
    group_dst: int | None = None,
) -> None:
    if parts := _to_root(_pickled(obj), _place(group, dst, group_dst), group):
        if object_gather_list is None:
            raise ValueError("Argument object_gather_list must be specified on destination rank.")
        object_gather_list[:] = [pickle.loads(part.data) for part in parts]


@_collective
def broadcast_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Group = None,
    device: Any = None,
    group_src: int | None = None,
) -> None:
    root = _place(group, src, group_src)
    data = _from_root([object_list] * _resolve(group).size(), _pickled, root, group)
    if _resolve(group).rank() != root:
        object_list[:] = pickle.loads(data.data)


@_collective
def scatter_object_list(
    scatter_object_output_list: list[Any],
    scatter_object_input_list: Sequence[Any] | None = None,
    src: int | None = None,
    group: Group = None,
    group_src: int | None = None,
) -> None:
    data = _from_root(scatter_object_input_list, _pickled, _place(group, src, group_src), group)
    scatter_object_output_list[0] = pickle.loads(data.data)


def isend(
    tensor: Tensor, dst: int | None = None, group: Group = None, tag: int = 0, group_dst: int | None = None
) -> Work:
    return Work(_resolve(group)._transport.post(_bytes_of(tensor), _place(group, dst, group_dst), tag, sending=True))


def irecv(
    tensor: Tensor, src: int | None = None, group: Group = None, tag: int = 0, group_src: int | None = None
) -> Work:
    data, peer = _bytes_of(tensor), None if src is None and group_src is None else _place(group, src, group_src)
    wait = _resolve(group)._transport.post(data, peer, tag, sending=False)

    def finish() -> int:
        sender = wait()
        _fill(tensor, data)
        return get_global_rank(group, sender)

    return Work(finish)


def send(
    tensor: Tensor, dst: int | None = None, group: Group = None, tag: int = 0, group_dst: int | None = None
) -> None:
    isend(tensor, dst, group, tag, group_dst).wait()


def recv(
    tensor: Tensor, src: int | None = None, group: Group = None, tag: int = 0, group_src: int | None = None
) -> int:
    """Returns the rank that sent the tensor."""
    work = irecv(tensor, src, group, tag, group_src)
    work.wait()
    return work._peer


@dataclass
class P2POp:
    op: Callable[..., Work]
    tensor: Tensor
    peer: int | None = None
    group: Group = None
    tag: int = 0
    group_peer: int | None = None


def batch_isend_irecv(p2p_op_list: Sequence[P2POp]) -> list[Work]:
    return [each.op(each.tensor, each.peer, each.group, each.tag, each.group_peer) for each in p2p_op_list]
