"""PyTorch's folder: `.distcp` files of records in `torch.save`'s format, and a `.metadata` that indexes them.

Each save writes files of new names, and then replaces `.metadata` in one step. Until then the earlier one is whole.
"""

from __future__ import annotations

import io
import os
import pickle
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as described
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.serialization._writing import replacing
from torchless.errors import UnsupportedError

_DATA_FILE = re.compile(r"__\d+_\d+(\.[0-9a-f]{32})?\.distcp")


@dataclass
class _StorageInfo:
    relative_path: str
    offset: int
    length: int
    transform_descriptors: Any = None


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name.endswith("Path"):
            return PurePosixPath  # of the folder that it was saved to
        if module == described.__name__ and getattr(vars(described).get(name), "__module__", None) == module:
            return vars(described)[name]
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype | torch.layout):
            return vars(torch)[name]
        if (module, name) in (("torch", "Size"), ("torch.serialization", "_get_layout"), (__name__, "_StorageInfo")):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"A checkpoint's metadata may not name {module}.{name}")


def _folder(path: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(path):
        raise UnsupportedError(f"A checkpoint must be a folder in the file system, unlike {path!r}")
    return Path(path)


def on_host(value: Any) -> Any:
    """A view would be saved with its whole storage."""
    if not isinstance(value, torch.Tensor):
        return value
    return value.to("cpu", copy=value.untyped_storage().nbytes() != value.nbytes).contiguous()


class FileSystemWriter:
    """One thread writes, whatever the options that tune PyTorch's threads say."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        single_file_per_rank: bool = True,
        sync_files: bool = True,
        thread_count: int = 1,
        per_thread_copy_ahead: int = 10_000_000,
        cache_staged_state_dict: bool = False,
        overwrite: bool = True,
    ) -> None:
        self.single_file_per_rank, self.sync_files, self.overwrite = single_file_per_rank, sync_files, overwrite
        self.reset(path)

    def reset(self, checkpoint_id: str | os.PathLike[str]) -> None:
        self.path = _folder(checkpoint_id)

    def _prepare(self) -> None:
        if not self.overwrite and (self.path / ".metadata").exists():
            raise RuntimeError(f"{self.path} holds a checkpoint already, and overwrite is False")
        self.path.mkdir(parents=True, exist_ok=True)

    def _write(self, values: Mapping[MetadataIndex, Any], rank: int, save_id: str) -> dict[MetadataIndex, Any]:
        stored = {}
        for number, indices in enumerate([list(values)] if self.single_file_per_rank else [[own] for own in values]):
            with open(self.path / (name := f"__{rank}_{number}.{save_id}.distcp"), "wb") as file:
                for index in indices:
                    torch.save(on_host(values[index]), record := io.BytesIO())
                    stored[index] = _StorageInfo(name, file.tell(), file.write(record.getbuffer()))
                file.flush()
                if self.sync_files:
                    os.fsync(file.fileno())
        return stored

    def _commit(self, metadata: Metadata) -> None:
        with replacing(self.path / ".metadata") as file:
            pickle.dump(metadata, file)
            file.flush()
            if self.sync_files:
                os.fsync(file.fileno())
        self._remove_others(_DATA_FILE, {place.relative_path for place in metadata.storage_data.values()})

    def _remove_others(self, pattern: re.Pattern[str], kept: set[str]) -> None:
        for file in self.path.iterdir():
            if pattern.fullmatch(file.name) and file.name not in kept:
                file.unlink(missing_ok=True)


class FileSystemReader:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.reset(path)

    def reset(self, checkpoint_id: str | os.PathLike[str]) -> None:
        self.path = _folder(checkpoint_id)

    def read_metadata(self) -> Metadata:
        with open(self.path / ".metadata", "rb") as file:
            return _MetadataUnpickler(file).load()

    def _read(self, index: MetadataIndex, place: Any) -> Any:
        """As in PyTorch, a value that is no tensor is unpickled without limits."""
        if place.transform_descriptors:
            raise UnsupportedError(f"This checkpoint needs {place.transform_descriptors}, which torchless lacks")
        if Path(place.relative_path).name != place.relative_path:
            raise ValueError(f"The checkpoint names a file outside its folder: {place.relative_path!r}")
        with open(self.path / place.relative_path, "rb") as file:
            if os.fstat(file.fileno()).st_size < place.offset + place.length:
                raise ValueError(f"{file.name} is cut short, and lacks {index.fqn}")
            file.seek(place.offset)
            record = io.BytesIO(file.read(place.length))
        if index.offset is None:
            return torch.load(record, weights_only=False)
        return torch.load(record, map_location="cpu", weights_only=True)
