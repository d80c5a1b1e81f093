"""Saving: the ranks tell each other what they have, write each box once, and the first of them commits."""

from __future__ import annotations

import contextlib
import copy
import uuid
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from torch import Tensor, distributed
from torch.distributed._groups import Group
from torch.distributed.checkpoint._chunks import boxes, flattened
from torch.distributed.checkpoint.api import Ranks, built_in
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    StorageMeta,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.stateful import Stateful


class _Saving:
    def __init__(self, state_dict: Mapping[str, Any], checkpoint_id: Any, writer: Any, planner: Any) -> None:
        if writer is None and not checkpoint_id:
            raise RuntimeError("Pass a checkpoint_id or a storage_writer")
        self.writer = built_in(writer or FileSystemWriter(checkpoint_id), FileSystemWriter)
        self.planner = built_in(planner or DefaultSavePlanner(), DefaultSavePlanner)
        if checkpoint_id:
            self.writer.reset(checkpoint_id)
        self.writer = copy.copy(self.writer)  # the next save may send it to another folder
        self.running = contextlib.ExitStack()
        self._state = {key: own.state_dict() if isinstance(own, Stateful) else own for key, own in state_dict.items()}
        self.values: dict[MetadataIndex, Any] = {}

    def plan(self, ranks: Ranks) -> list[Metadata]:
        return ranks.together("Planning the checkpoint", lambda: self._survey(ranks.rank))

    def _survey(self, rank: int) -> Metadata:
        """Of what this rank has."""
        own = Metadata({}, {}, {}, StorageMeta(str(self.writer.path), save_id := uuid.uuid4().hex), "1.0.0")
        for name, (path, container, key) in flattened(self._state, self.planner.flatten_state_dict).items():
            value, own.planner_data[name] = container[key], path
            if not isinstance(value, Tensor):
                own.state_dict_metadata[name], self.values[MetadataIndex(name)] = BytesStorageMetadata(), value
                continue
            if value.is_meta:
                raise ValueError(f"{name!r} is on the meta device, and has no values to save")
            kind = own.state_dict_metadata[name] = TensorStorageMetadata(TensorProperties(value.dtype), value.shape, [])
            for offsets, box in boxes(value):
                kind.chunks.append(ChunkStorageMetadata(offsets, box.shape))
                self.values[MetadataIndex(name, offsets)] = box
        self.writer._prepare()
        if not rank:
            self._ticket = self.running.enter_context(self.writer._running(save_id))
        return own

    def _merge(self, surveys: list[Metadata], rank: int) -> tuple[Metadata, list[MetadataIndex]]:
        """The whole checkpoint's metadata, and this rank's share of the writing."""
        whole = Metadata({}, {}, {}, surveys[0].storage_meta, surveys[0].version)
        holders: dict[MetadataIndex, list[int]] = {}
        sizes: dict[MetadataIndex, int] = {}
        for holder, survey in enumerate(surveys):
            whole.planner_data |= survey.planner_data
            for name, kind in survey.state_dict_metadata.items():
                if isinstance(kind, BytesStorageMetadata):
                    whole.state_dict_metadata[name] = kind
                    holders.setdefault(MetadataIndex(name), [holder])
                    continue
                known = whole.state_dict_metadata.setdefault(
                    name, TensorStorageMetadata(kind.properties, kind.size, [])
                )
                if known.size != kind.size:
                    raise ValueError(f"{name!r} has {kind.size} on rank {holder}, and {known.size} on another")
                for chunk in kind.chunks:
                    if (index := MetadataIndex(name, chunk.offsets)) not in holders:
                        known.chunks.append(chunk)
                        sizes[index] = chunk.sizes.numel()
                    holders.setdefault(index, []).append(holder)
        for name, kind in whole.state_dict_metadata.items():
            if hasattr(kind, "chunks") and sum(chunk.sizes.numel() for chunk in kind.chunks) != kind.size.numel():
                raise ValueError(f"The ranks' shards of {name!r} do not make up the tensor. All of its ranks must save")
        spreads = not self.planner.dedup_save_to_lowest_rank and getattr(self.writer, "save_distributed", True)
        loads, own = [0] * len(surveys), []
        for index, able in holders.items():
            loads[writer := min(able, key=loads.__getitem__) if spreads else able[0]] += sizes.get(index, 0)
            own += [index] * (writer == rank)
        return whole, own

    def finish(self, surveys: list[Metadata], ranks: Ranks) -> Metadata:
        merged: list[Metadata] = []
        save_id: str = surveys[0].storage_meta.save_id  # type: ignore[assignment, union-attr]

        def write() -> dict[MetadataIndex, Any]:
            whole, own = self._merge(surveys, ranks.rank)
            merged.append(whole)
            return self.writer._write({index: self.values[index] for index in own}, ranks.rank, save_id)

        def commit() -> None:
            if not ranks.rank:
                with self.running:
                    self.writer._commit(merged[0], save_id, self._ticket)

        for stored in ranks.together("Writing the checkpoint", write):
            merged[0].storage_data |= stored
        ranks.together("Finishing the checkpoint", commit)
        return merged[0]


def save(
    state_dict: Mapping[str, Any],
    *,
    checkpoint_id: Any = None,
    storage_writer: FileSystemWriter | None = None,
    planner: DefaultSavePlanner | None = None,
    process_group: Group = None,
    no_dist: bool = False,
) -> Metadata:
    saving, ranks = _Saving(state_dict, checkpoint_id, storage_writer, planner), Ranks(process_group, no_dist)
    with saving.running:
        return saving.finish(saving.plan(ranks), ranks)


def save_state_dict(state_dict: Mapping[str, Any], storage_writer: FileSystemWriter, **options: Any) -> Metadata:
    return save(state_dict, storage_writer=storage_writer, **options)


def async_save(
    state_dict: Mapping[str, Any],
    *,
    checkpoint_id: Any = None,
    storage_writer: FileSystemWriter | None = None,
    planner: DefaultSavePlanner | None = None,
    process_group: Group = None,
    no_dist: bool = False,
) -> Future[Metadata]:
    """Copies the state to host memory, and leaves the rest to a thread with a process group of its own."""
    saving = _Saving(state_dict, checkpoint_id, storage_writer, planner)
    with saving.running:
        surveys = saving.plan(Ranks(process_group, no_dist))
        for index, value in saving.values.items():
            saving.values[index] = value.to("cpu", copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)
        members = distributed.get_process_group_ranks(process_group) if len(surveys) > 1 else None
        group = distributed.new_group(members, sort_ranks=False) if members else None
        saving.running = saving.running.pop_all()  # for the thread to end

    def finish() -> Metadata:
        try:
            with saving.running:
                return saving.finish(surveys, Ranks(group, no_dist=not group))
        finally:
            if group:
                distributed.destroy_process_group(group)

    future = (executor := ThreadPoolExecutor(1, "checkpoint")).submit(finish)
    executor.shutdown(wait=False)
    return future
