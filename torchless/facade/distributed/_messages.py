"""Messages from one rank to another."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed._groups import Group, GroupMember, get_global_rank, place_in, resolve
from torch.distributed._staging import source, target
from torch.distributed._work import Work


def _post(tensor: Tensor, rank: int | None, group_rank: int | None, group: Group, tag: int, sending: bool) -> Any:
    if group == GroupMember.NON_GROUP_MEMBER:
        return None
    peer = None if rank is None and group_rank is None else place_in(group, rank, group_rank)
    if sending and peer is None:
        raise ValueError("A message needs dst or group_dst")
    worker, staged = resolve(group)._worker, source(tensor) if sending else target(tensor)
    worker.raise_failure()
    wait = worker.transport.post(staged.bytes, peer, tag, sending=sending)

    def finish() -> int:
        other = wait(worker.timeout)
        if not sending:
            staged.store()
        return other

    return worker.message(finish, [tensor])


def isend(
    tensor: Tensor, dst: int | None = None, group: Group = None, tag: int = 0, group_dst: int | None = None
) -> Work:
    return _post(tensor, dst, group_dst, group, tag, sending=True)


def irecv(
    tensor: Tensor, src: int | None = None, group: Group = None, tag: int = 0, group_src: int | None = None
) -> Work:
    return _post(tensor, src, group_src, group, tag, sending=False)


def send(
    tensor: Tensor, dst: int | None = None, group: Group = None, tag: int = 0, group_dst: int | None = None
) -> None:
    if work := isend(tensor, dst, group, tag, group_dst):
        work.wait()


def recv(
    tensor: Tensor, src: int | None = None, group: Group = None, tag: int = 0, group_src: int | None = None
) -> int:
    """Returns the rank that sent the tensor."""
    if not (work := irecv(tensor, src, group, tag, group_src)):
        return -1
    work.wait()
    return get_global_rank(group, work.source_rank())


def send_object_list(
    object_list: list[Any],
    dst: int | None = None,
    group: Group = None,
    device: Any = None,
    group_dst: int | None = None,
) -> None:
    data = torch.frombuffer(bytearray(pickle.dumps(object_list)), dtype=torch.uint8)
    for tensor in (torch.tensor(len(data), device="cpu"), data):
        send(tensor, dst, group, group_dst=group_dst)


def recv_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Group = None,
    device: Any = None,
    group_src: int | None = None,
) -> int:
    if (sender := recv(size := torch.tensor(0, device="cpu"), src, group, group_src=group_src)) >= 0:
        recv(data := torch.empty(int(size), dtype=torch.uint8, device="cpu"), sender, group)
        object_list[:] = pickle.loads(data.numpy())
    return sender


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
