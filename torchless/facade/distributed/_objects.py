"""Collectives on Python objects. As in PyTorch they are pickled, so the ranks must trust each other."""

import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from torch.distributed._collectives import NOTHING, collective, one_per_rank
from torch.distributed._groups import Group, place_in, resolve


def _exchange(intent: str, outgoing: Mapping[int, Any], group: Group) -> dict[int, Any]:
    """From the objects for some ranks to the objects from some ranks."""
    members = resolve(group)
    distinct = {id(value): value for value in outgoing.values()}
    pickled = {key: np.frombuffer(pickle.dumps(value), np.uint8) for key, value in distinct.items()}
    parts = [pickled[id(outgoing[rank])] if rank in outgoing else NOTHING for rank in range(members.size())]
    received: list[np.ndarray] = []

    def transfer(sizes: list[list[int]]) -> None:
        received.extend(np.empty(sent[members.rank()], np.uint8) for sent in sizes)
        members._worker.transport.all_to_all(received, parts)

    members._worker.collective(intent, transfer, note=[part.size for part in parts]).wait()
    return {rank: pickle.loads(part.data) for rank, part in enumerate(received) if part.size}


def gathered(obj: Any, group: Group = None) -> list[Any]:
    """Every rank's object."""
    return list(_exchange("all_gather_object", dict.fromkeys(range(resolve(group).size()), obj), group).values())


@collective
def all_gather_object(object_list: list[Any], obj: Any, group: Group = None) -> None:
    object_list[: resolve(group).size()] = gathered(obj, group)


@collective
def gather_object(
    obj: Any,
    object_gather_list: list[Any] | None = None,
    dst: int | None = None,
    group: Group = None,
    group_dst: int | None = None,
) -> None:
    root = place_in(group, dst, group_dst)
    if resolve(group).rank() == root and object_gather_list is None:
        raise ValueError("The rank that gathers must pass object_gather_list")
    received = _exchange(f"gather_object to rank {root}", {root: obj}, group)
    if object_gather_list is not None:
        object_gather_list[: len(received)] = received.values()


@collective
def broadcast_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Group = None,
    device: Any = None,
    group_src: int | None = None,
) -> None:
    """`device` is where PyTorch would put the bytes on their way."""
    root, members = place_in(group, src, group_src), resolve(group)
    others = [rank for rank in range(members.size()) if rank != root] if members.rank() == root else []
    received = _exchange(f"broadcast_object_list from rank {root}", dict.fromkeys(others, object_list), group)
    object_list[:] = received.get(root, object_list)


@collective
def scatter_object_list(
    scatter_object_output_list: list[Any],
    scatter_object_input_list: Sequence[Any] | None = None,
    src: int | None = None,
    group: Group = None,
    group_src: int | None = None,
) -> None:
    root = place_in(group, src, group_src)
    outgoing = dict(enumerate(one_per_rank(scatter_object_input_list, group))) if resolve(group).rank() == root else {}
    scatter_object_output_list[0] = _exchange(f"scatter_object_list from rank {root}", outgoing, group)[root]
