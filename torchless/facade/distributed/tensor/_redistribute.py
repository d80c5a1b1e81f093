"""From one placement of a tensor to another, by collectives on the local tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed._differentiable import reduced
from torch.distributed._groups import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor._utils import REPLICATE, SHARDS, Placements, local_shape, pieces
from torch.distributed.tensor.placement_types import Partial, _NormPartial


def shard_of(whole: Tensor, placement: Any, ranks: int, rank: int) -> Tensor:
    """A view, unless the placement is strided."""
    dim = placement.dim
    parts = [whole.narrow(dim, run.start, len(run)) for run in pieces(whole.shape[dim], placement, ranks, rank)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _shards(whole: Tensor, placement: Any, group: ProcessGroup) -> list[Tensor]:
    return [shard_of(whole, placement, group.size(), rank) for rank in range(group.size())]


def _joined(local: Tensor, placement: Any, length: int, outgoing: list[Tensor], group: ProcessGroup) -> Tensor:
    """Send `outgoing`, and put together the shards that come in, which are like `local` in the other dimensions."""
    dim, shape = placement.dim, local.shape
    lengths = [list(map(len, pieces(length, placement, group.size(), rank))) for rank in range(group.size())]
    incoming = [local.new_empty((*shape[:dim], sum(own), *shape[dim + 1 :])) for own in lengths]
    if not local.is_meta:
        distributed.all_to_all(incoming, outgoing, group)
    blocks = zip(*[shard.split(own, dim) for shard, own in zip(incoming, lengths)])
    return torch.cat([piece for block in blocks for piece in block], dim)


def _reduce(local: Tensor, source: Partial, target: Any, group: ProcessGroup) -> Tensor:
    op = distributed.ReduceOp[source.reduce_op.upper()]
    if local.is_meta:
        whole = local
    elif isinstance(source, _NormPartial):
        whole = (reduced(local.double() ** source.norm_type, op, group) ** (1 / source.norm_type)).to(local.dtype)
    elif isinstance(target, SHARDS):
        shards = _shards(local, target, group)
        distributed.reduce_scatter(own := local.new_empty(shards[group.rank()].shape), shards, op, group)
        return own
    else:
        whole = reduced(local, op, group)
    return _spread(whole, target, group.size(), group.rank())


def _spread(whole: Tensor, target: Any, ranks: int, rank: int) -> Tensor:
    """From a replica, which takes no collective."""
    if isinstance(target, SHARDS):
        return shard_of(whole, target, ranks, rank).clone(memory_format=torch.contiguous_format)
    if not isinstance(target, Partial) or target.reduce_op not in ("sum", "product", "bxor"):
        return whole
    if target == Partial() and whole.is_floating_point():
        return whole / ranks
    return torch.full_like(whole, target.reduce_op == "product") if rank else whole.clone()


def _changing(source: Placements, target: Placements) -> list[int]:
    """A shard of a shard must be put together before the outer one can change, even if it is wanted again."""
    changing: list[int] = []
    for at, placement in enumerate(source):
        outer = [side[before] for before in changing for side in (source, target)]
        disturbed = isinstance(placement, SHARDS) and any(getattr(each, "dim", None) == placement.dim for each in outer)
        if placement != target[at] or disturbed:
            changing.append(at)
    return changing


def moved(local: Tensor, shape: Sequence[int], mesh: DeviceMesh, source: Placements, target: Placements) -> Tensor:
    """This rank's part under `target`. It is `local` itself if nothing has to change. Autograd must be off."""
    changing = [at for at in _changing(source, target) if mesh.shape[at] > 1] if source != target else []
    current = list(source)
    for at in reversed(changing):
        if isinstance(source[at], SHARDS):
            group, length = mesh.get_group(at), local_shape(shape, mesh, source[:at])[source[at].dim]
            if len(changing) == 1 and isinstance(target[at], SHARDS) and target[at].dim != source[at].dim:
                outgoing = _shards(local, target[at], group)
                return _joined(outgoing[group.rank()], source[at], length, outgoing, group)
            local, current[at] = _joined(local, source[at], length, [local] * group.size(), group), REPLICATE
    for at in changing:
        if isinstance(current[at], Partial):
            local = _reduce(local, current[at], target[at], mesh.get_group(at))
        else:
            local = _spread(local, target[at], mesh.shape[at], mesh._place()[at])
    return local


def own_part(whole: Tensor, mesh: DeviceMesh, placements: Placements) -> Tensor:
    """Of a tensor that every rank has."""
    with torch.no_grad():
        return moved(whole, whole.shape, mesh, (REPLICATE,) * mesh.ndim, placements)
