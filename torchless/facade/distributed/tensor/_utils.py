"""Which part of a tensor each rank has."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.placement_types import Partial, Placement, Replicate, Shard, _StridedShard

Placements = tuple[Any, ...]
Runs = list[range]
"""Positions along one dimension, in their order."""

SHARDS = (Shard, _StridedShard)
REPLICATE = Replicate()


def pieces(length: int, placement: Shard | _StridedShard, ranks: int, rank: int) -> Runs:
    """A rank's piece of each block of a dimension."""
    found = []
    for block in range(placement.split_factor):
        block_length, start = Shard.local_shard_size_and_offset(length, placement.split_factor, block)
        size, offset = Shard.local_shard_size_and_offset(block_length, ranks, rank)
        found.append(range(start + offset, start + offset + size))
    return found


def _within(runs: Runs, wanted: range) -> Runs:
    found, passed = [], 0
    for run in runs:
        found.append(run[max(wanted.start - passed, 0) : max(wanted.stop - passed, 0)])
        passed += len(run)
    return [run for run in found if run]


@functools.lru_cache(4096)
def local_runs(shape: tuple[int, ...], mesh: DeviceMesh, placements: Placements) -> tuple[Runs, ...]:
    """For each dimension. With fewer placements than the mesh has dimensions, it is what those leave."""
    runs = [[range(size)] for size in shape]
    for placement, ranks, rank in zip(placements, mesh.shape, mesh._place()):
        if isinstance(placement, SHARDS):
            own = runs[placement.dim]
            kept = pieces(sum(map(len, own)), placement, ranks, rank)
            runs[placement.dim] = [run for piece in kept for run in _within(own, piece)]
    return tuple(runs)


def local_shape(shape: Sequence[int], mesh: DeviceMesh, placements: Placements) -> tuple[int, ...]:
    return tuple(sum(map(len, runs)) for runs in local_runs(tuple(shape), mesh, placements))


def compute_local_shape_and_global_offset(
    global_shape: Sequence[int], mesh: DeviceMesh, placements: Sequence[Placement]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    runs = local_runs(tuple(global_shape), mesh, tuple(placements))
    offsets = tuple(own[0].start if own else size for own, size in zip(runs, global_shape))
    return local_shape(global_shape, mesh, tuple(placements)), offsets


def checked(placements: Sequence[Placement] | None, mesh: DeviceMesh, ndim: int) -> Placements:
    """One for each dimension of the mesh, with no negative dimensions. By default, replicas."""
    if placements is None:
        return (REPLICATE,) * mesh.ndim
    if len(placements) != mesh.ndim or not all(isinstance(each, Placement) for each in placements):
        raise ValueError(f"A mesh of {mesh.ndim} dimensions needs as many placements, unlike {placements}")
    if any(isinstance(each, SHARDS) and not -ndim <= each.dim < ndim for each in placements):
        raise AssertionError(f"A tensor of {ndim} dimensions cannot be placed as {placements}")
    return tuple(
        dataclasses.replace(each, dim=each.dim + ndim) if isinstance(each, SHARDS) and each.dim < 0 else each
        for each in placements
    )


def reduced(placements: Placements) -> Placements:
    """With replicas for the partial values, which is also how the gradient lies."""
    return tuple(REPLICATE if isinstance(each, Partial) else each for each in placements)
