"""Loading: each rank reads the stored boxes that overlap its own."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.distributed._groups import Group
from torch.distributed.checkpoint._chunks import boxes, flattened, overlap, put
from torch.distributed.checkpoint.api import Ranks, built_in
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, _EmptyStateDictLoadPlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.stateful import Stateful


def blank(kind: Any) -> Any:
    is_tensor = isinstance(kind, TensorStorageMetadata)
    return torch.empty(kind.size, dtype=kind.properties.dtype, device="cpu") if is_tensor else None


class _Loading:
    def __init__(self, state: dict[str, Any], reader: FileSystemReader, planner: DefaultLoadPlanner) -> None:
        self._state, self._reader, self._planner = state, reader, planner
        self._copies: dict[MetadataIndex, list[tuple[Tensor, Any]]] = defaultdict(list)
        self._objects: dict[MetadataIndex, tuple[Any, Any]] = {}

    def plan(self) -> None:
        """Nothing is overwritten until every rank's plan has been found to fit."""
        self._metadata = self._reader.read_metadata()
        kinds = self._metadata.state_dict_metadata
        for name, kind in kinds.items() if isinstance(self._planner, _EmptyStateDictLoadPlanner) else ():
            put(self._state, (self._metadata.planner_data or {}).get(name, (name,)), blank(kind))
        for name, (_, container, key) in flattened(self._state, self._planner.flatten_state_dict).items():
            if name not in kinds:
                if not self._planner.allow_partial_load:
                    raise RuntimeError(f"Missing key in checkpoint state_dict: {name}.")
            elif not isinstance(kinds[name], TensorStorageMetadata):
                self._objects[MetadataIndex(name)] = container, key
            else:
                if not isinstance(container[key], Tensor):
                    raise ValueError(f"The checkpoint has a tensor for {name!r}, and the state dict has none to fill")
                if container[key].is_meta:
                    container[key] = torch.empty_like(container[key], device=torch._C._get_accelerator().type)
                self._plan_tensor(name, container[key], kinds[name])

    def _plan_tensor(self, name: str, tensor: Tensor, kind: TensorStorageMetadata) -> None:
        if tensor.shape != kind.size:
            raise ValueError(f"Size mismatch between saved {kind.size} and current: {tensor.shape} for {name}")
        for offsets, box in boxes(tensor):
            found = {
                chunk.offsets: overlap(offsets, box.shape, chunk.offsets, chunk.sizes)
                for chunk in kind.chunks
                if math.prod(chunk.sizes)
            }
            parts = {origin: (box[shared[0]], shared[1]) for origin, shared in found.items() if shared}
            if sum(part.numel() for part, _ in parts.values()) < box.numel():
                raise ValueError(f"The checkpoint lacks a part of {name!r}")
            for origin, copy in parts.items():
                self._copies[MetadataIndex(name, origin)].append(copy)

    @torch.no_grad()
    def read(self) -> None:
        places = self._metadata.storage_data
        for index, copies in self._copies.items():
            stored = self._reader._read(index, places[index])
            for target, within in copies:
                target.copy_(stored[within])
        for index, (container, key) in self._objects.items():
            container[key] = self._reader._read(index, places[index])


def load(
    state_dict: dict[str, Any],
    *,
    checkpoint_id: Any = None,
    storage_reader: FileSystemReader | None = None,
    planner: DefaultLoadPlanner | None = None,
    process_group: Group = None,
    no_dist: bool = False,
) -> None:
    """Tensors are filled in place, and other values are replaced."""
    if storage_reader is None and not checkpoint_id:
        raise RuntimeError("Pass a checkpoint_id or a storage_reader")
    reader = built_in(storage_reader or FileSystemReader(checkpoint_id), FileSystemReader)
    if checkpoint_id:
        reader.reset(checkpoint_id)
    owners = {key: state_dict[key] for key in sorted(state_dict, key=str) if isinstance(state_dict[key], Stateful)}
    state = dict(state_dict) | {key: owner.state_dict() for key, owner in owners.items()}
    loading = _Loading(state, reader, built_in(planner or DefaultLoadPlanner(), DefaultLoadPlanner))
    ranks = Ranks(process_group, no_dist)
    ranks.together("Planning to load the checkpoint", loading.plan)
    ranks.together("Reading the checkpoint", loading.read)
    for key, owner in owners.items():
        owner.load_state_dict(state.pop(key))
    state_dict.update(state)


def load_state_dict(state_dict: dict[str, Any], storage_reader: FileSystemReader, **options: Any) -> None:
    load(state_dict, storage_reader=storage_reader, **options)
