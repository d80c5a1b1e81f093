"""Checkpoints as safetensors files. A shard's file says in its header where each of its tensors lies in the whole."""

from __future__ import annotations

import json
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter, draft_of, on_host
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torchless.files.replacing import put_in_place, replacing

_SHARDING = "DCP_SHARDING_INFO"
_INDEX = "model.safetensors.index.json"
_MIXED = ".torchless-renaming"  # exists while a folder may hold files of two saves
_SHARD_FILE = re.compile(r"shard-\d{5}-model-\d{5}-of-\d{5}\.safetensors(\.unfinished)?")
_WHOLE_FILE = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")


def file_name(name: str, numbers: Mapping[str, int] | None) -> str:
    return (
        f"model-{numbers[name]:05}-of-{max(numbers.values()):05}.safetensors" if numbers else file_name(name, {name: 1})
    )


def put_all_in_place(folder: Path, drafts: Mapping[str, Path]) -> None:
    """No rename covers several files, so readers are told to keep off until the last one."""
    if len(drafts) > 1:
        (folder / _MIXED).touch()
    for name, draft in drafts.items():
        put_in_place(draft, folder / name)
    (folder / _MIXED).unlink(missing_ok=True)


def write_index(folder: Path, files: Mapping[str, str], metadata: Metadata) -> None:
    kinds = [metadata.state_dict_metadata[name] for name in files]
    total = sum(kind.size.numel() * kind.properties.dtype.itemsize for kind in kinds)
    index = {"metadata": {"total_size": total}, "weight_map": files}
    with replacing(folder / _INDEX) as file:
        file.write(json.dumps(index, indent=2).encode())


class HuggingFaceStorageWriter(FileSystemWriter):
    """The format fixes the files' names, so they are written under others, and renamed once all are complete."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        fqn_to_index_mapping: Mapping[str, int] | None = None,
        thread_count: int = 1,
        save_distributed: bool = False,
        enable_consolidation: bool = False,
        thread_count_consolidation: int = 1,
    ) -> None:
        super().__init__(Path(path, "sharded") if enable_consolidation else path)
        self.fqn_to_index_mapping, self.save_distributed = fqn_to_index_mapping, save_distributed
        self.enable_consolidation = enable_consolidation
        self.consolidated_output_path = self.path.parent if enable_consolidation else None

    def _write(self, values: Mapping[MetadataIndex, Any], rank: int, save_id: str) -> dict[MetadataIndex, Any]:
        from safetensors.torch import save_file

        if values and rank and not self.save_distributed:
            raise ValueError("Sharded tensors need save_distributed=True")
        files: dict[str, dict[str, MetadataIndex]] = defaultdict(dict)
        for index in values:
            name = f"shard-{rank + 1:05}-" * self.save_distributed + file_name(index.fqn, self.fqn_to_index_mapping)
            if index.offset is None or files[name].setdefault(index.fqn, index) is not index:
                raise ValueError(f"safetensors holds only tensors with one box on each rank, unlike {index.fqn!r}")
        for name, indices in files.items():
            offsets = json.dumps({key: {"saved_offsets": list(index.offset or ())} for key, index in indices.items()})
            tensors = {key: on_host(values[index]).clone() for key, index in indices.items()}  # ties are refused
            save_file(
                tensors, draft_of(self.path / name, save_id), {_SHARDING: offsets, "DCP_VERSION": "1.0", "format": "pt"}
            )
        return {index: name for name, indices in files.items() for index in indices.values()}

    def _replaces(self, metadata: Metadata) -> set[str]:
        return {*metadata.state_dict_metadata, *metadata.storage_data.values()}

    def _remove_superseded(self, files: Mapping[str, str]) -> None:
        """An earlier save may have put the same tensors in files that it numbered otherwise."""
        from safetensors import safe_open

        for name in set(filter(_WHOLE_FILE.fullmatch, os.listdir(self.path))) - set(files.values()):
            with safe_open(self.path / name, "pt") as file:
                is_superseded = _SHARDING in (file.metadata() or {}) and set(file.keys()) <= files.keys()
            if is_superseded:
                (self.path / name).unlink()

    def _publish(self, metadata: Metadata, save_id: str) -> None:
        from torch.distributed.checkpoint._consolidate_hf_safetensors import consolidate_safetensors_files

        names = set(metadata.storage_data.values())
        put_all_in_place(self.path, {name: draft_of(self.path / name, save_id) for name in names})
        for name in set(filter(_SHARD_FILE.fullmatch, os.listdir(self.path))) - names:
            (self.path / name).unlink(missing_ok=True)
        self._remove_superseded(files := {index.fqn: name for index, name in metadata.storage_data.items()})
        if not self.save_distributed:
            write_index(self.path, files, metadata)
        elif self.consolidated_output_path:
            numbers = self.fqn_to_index_mapping or dict.fromkeys(metadata.state_dict_metadata, 1)
            consolidate_safetensors_files(self.path, self.consolidated_output_path, numbers)


def _version(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


class HuggingFaceStorageReader(FileSystemReader):
    def __init__(self, path: str | os.PathLike[str], thread_count: int = 1) -> None:
        super().__init__(path)

    def read_metadata(self) -> Metadata:
        from safetensors import safe_open
        from safetensors.torch import _getdtype

        metadata = Metadata({}, storage_data={})
        self._versions = {path: _version(path) for path in self.path.iterdir() if path.suffix == ".safetensors"}
        if (marker := self.path / _MIXED).exists():
            raise RuntimeError(
                f"A save to {self.path} is finishing or was interrupted, so its files may be of two checkpoints. "
                f"To load them all the same, delete {marker}."
            )
        # Where files hold the same box, the newest counts.
        for path in sorted(self._versions, key=lambda path: (self._versions[path][-1], path)):
            with safe_open(path, "pt") as file:
                sharding = json.loads((file.metadata() or {}).get(_SHARDING, "{}"))
                for name in file.keys():  # noqa: SIM118
                    sizes, dtype = torch.Size((part := file.get_slice(name)).get_shape()), _getdtype(part.get_dtype())
                    offsets = torch.Size(sharding[name]["saved_offsets"] if name in sharding else [0] * len(sizes))
                    kind = TensorStorageMetadata(TensorProperties(dtype), sizes, [])
                    kind = metadata.state_dict_metadata.setdefault(name, kind)
                    kind.size = torch.Size([max(known, a + b) for known, a, b in zip(kind.size, offsets, sizes)])
                    kind.chunks.append(ChunkStorageMetadata(offsets, sizes))
                    metadata.storage_data[MetadataIndex(name, offsets)] = path
        return metadata

    def _read(self, index: MetadataIndex, place: Any) -> Any:
        from safetensors import safe_open

        with safe_open(place, "pt") as file:
            if _version(place) != self._versions[place]:
                raise RuntimeError(f"{place} was saved again while the checkpoint was being loaded")
            return file.get_tensor(index.fqn)
