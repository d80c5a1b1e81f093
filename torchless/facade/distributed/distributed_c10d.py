"""Process groups: who takes part, and under which rank."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from importlib.util import find_spec
from typing import Any

from torch.distributed._launch import mpi_world_size, mpiexec_line
from torch.distributed._transport import OverMpi, Solo
from torch.distributed.constants import default_pg_timeout
from torchless.errors import UnsupportedError

_group_numbers = itertools.count()


class Backend(str):
    GLOO, MPI, NCCL = "gloo", "mpi", "nccl"


@dataclass
class FileStore:
    """Accepted by `init_process_group`, which has no use for it: MPI finds the ranks."""

    file_name: str
    world_size: int = -1


class ProcessGroup:
    def __init__(self, transport: Solo, ranks: Sequence[int], own_rank: int, backend: str) -> None:
        self._transport, self._ranks, self._own_rank, self._backend = transport, list(ranks), own_rank, backend

    def rank(self) -> int:
        return self._ranks.index(self._own_rank)

    def size(self) -> int:
        return len(self._ranks)

    def __deepcopy__(self, memo: object) -> ProcessGroup:
        return self


class GroupMember:
    WORLD: ProcessGroup | None = None
    NON_GROUP_MEMBER = -100  # what `new_group` returns on the ranks that it leaves out


group = GroupMember


def is_available() -> bool:
    return True


def is_mpi_available() -> bool:
    return find_spec("mpi4py") is not None


def is_gloo_available() -> bool:
    return False


is_nccl_available = is_xccl_available = is_torchelastic_launched = is_gloo_available


def is_initialized() -> bool:
    return GroupMember.WORLD is not None


def _get_default_group() -> ProcessGroup:
    if GroupMember.WORLD is None:
        raise ValueError("Default process group has not been initialized, please make sure to call init_process_group.")
    return GroupMember.WORLD


def _resolve(group: ProcessGroup | None) -> ProcessGroup:
    if group == GroupMember.NON_GROUP_MEMBER:
        raise ValueError("This rank does not belong to the given group")
    return group or _get_default_group()


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: timedelta | None = None,
    world_size: int = -1,
    rank: int = -1,
    store: Any = None,
    group_name: str = "",
    pg_options: Any = None,
    device_id: Any = None,
) -> None:
    """Join the ranks that `mpiexec` started. The arguments about rendezvous and transport have nothing to configure."""
    if is_initialized():
        raise ValueError("trying to initialize the default process group twice!")
    transport, own_rank, size = Solo(), 0, 1
    wanted_size = world_size if world_size > 0 else int(os.environ.get("WORLD_SIZE", "0"))
    if mpi_world_size() > 1:
        transport = OverMpi.world(str(next(_group_numbers)), (timeout or default_pg_timeout).total_seconds())
        own_rank, size = transport.place
    if wanted_size not in (0, size):
        raise UnsupportedError(
            f"A group of {wanted_size} processes was asked for, but MPI started {size}, and torchless joins only "
            f"the processes that mpiexec starts. Run: {mpiexec_line(wanted_size)}"
        )
    if rank not in (-1, own_rank):
        raise ValueError(f"rank={rank} was given, but MPI made this process rank {own_rank}")
    GroupMember.WORLD = ProcessGroup(transport, range(size), own_rank, Backend(backend or Backend.MPI))


def destroy_process_group(group: ProcessGroup | None = None) -> None:
    if group != GroupMember.NON_GROUP_MEMBER and _resolve(group) is GroupMember.WORLD:
        GroupMember.WORLD = None


def new_group(
    ranks: Sequence[int] | None = None,
    timeout: timedelta | None = None,
    backend: str | None = None,
    pg_options: Any = None,
    use_local_synchronization: bool = False,
    group_desc: str | None = None,
    device_id: Any = None,
    sort_ranks: bool = True,
) -> Any:
    world = _get_default_group()
    members = list(world._ranks if ranks is None else sorted(ranks) if sort_ranks else ranks)
    if len(set(members) & set(world._ranks)) != len(members):
        raise ValueError(
            f"A group's ranks must be distinct and less than the world size, {world.size()}, but got {members}"
        )
    name = str(members if use_local_synchronization else next(_group_numbers))
    if world.rank() not in members:
        return GroupMember.NON_GROUP_MEMBER
    transport = world._transport.subgroup(members, name, (timeout or default_pg_timeout).total_seconds())
    return ProcessGroup(transport, members, world.rank(), Backend(backend or world._backend))


def get_rank(group: ProcessGroup | None = None) -> int:
    return -1 if group == GroupMember.NON_GROUP_MEMBER else _resolve(group).rank()


def get_world_size(group: ProcessGroup | None = None) -> int:
    return -1 if group == GroupMember.NON_GROUP_MEMBER else _resolve(group).size()


def get_backend(group: ProcessGroup | None = None) -> str:
    return _resolve(group)._backend


def get_process_group_ranks(group: ProcessGroup | None) -> list[int]:
    return list(_resolve(group)._ranks)


def get_global_rank(group: ProcessGroup | None, group_rank: int) -> int:
    if not 0 <= group_rank < _resolve(group).size():
        raise ValueError(f"Group rank {group_rank} is not part of the group")
    return _resolve(group)._ranks[group_rank]


def get_group_rank(group: ProcessGroup | None, global_rank: int) -> int:
    if global_rank not in _resolve(group)._ranks:
        raise ValueError(f"Global rank {global_rank} is not part of the group")
    return _resolve(group)._ranks.index(global_rank)
