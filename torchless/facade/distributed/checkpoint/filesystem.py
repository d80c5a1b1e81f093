"""PyTorch's folder: `.distcp` files of records in `torch.save`'s format, and a `.metadata` that indexes them.

Each save writes files of new names, and then replaces `.metadata` in one step. Until then the earlier one is whole.
Saves may overlap. Each holds a lock that keeps the others from removing its files, and they commit one at a time.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import pickle
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as described
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torchless.errors import UnsupportedError
from torchless.files.locks import clear_abandoned, locked

_DATA_FILE = re.compile(r"__\d+_\d+(?:\.([0-9a-f]{32}))?\.distcp")
_DRAFT = re.compile(r"\..+\.([0-9a-f]{32})\.unfinished")
_SAVE_LOCK = re.compile(r"\.([0-9a-f]{32})\.lock")
_COMMIT_LOCK = ".torchless-lock"
_tickets = itertools.count()  # the order in which this process began its saves
_committed: dict[Path, dict[str, int]] = {}  # in each folder, the ticket of the save that last replaced each thing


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
    return Path(path).absolute()  # the program may change its folder while a save runs


def draft_of(path: Path, save_id: str) -> Path:
    return path.with_name(f".{path.name}.{save_id}.unfinished")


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

    def _check_vacant(self) -> None:
        if not self.overwrite and (self.path / ".metadata").exists():
            raise RuntimeError(f"{self.path} holds a checkpoint already, and overwrite is False")

    def _prepare(self) -> None:
        self._check_vacant()
        self.path.mkdir(parents=True, exist_ok=True)

    def _lock_of(self, save_id: str) -> Path:
        return self.path / f".{save_id}.lock"

    @contextlib.contextmanager
    def _running(self, save_id: str) -> Iterator[int]:
        """On the first rank, from before any rank writes until the save has ended. Gives the save's ticket."""
        try:
            with locked(self._lock_of(save_id)):
                yield next(_tickets)
        finally:
            with contextlib.suppress(FileNotFoundError), locked(self.path / _COMMIT_LOCK):
                self._remove_leftovers()
                if not any(map(_SAVE_LOCK.fullmatch, os.listdir(self.path))):  # no save is left to be overtaken
                    _committed.pop(self.path.resolve(), None)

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

    def _commit(self, metadata: Metadata, save_id: str, ticket: int) -> None:
        with locked(self.path / _COMMIT_LOCK):
            if not self._lock_of(save_id).exists():  # where machines do not see each other's locks
                raise RuntimeError(f"Another program has removed this save's files from {self.path}")
            self._check_vacant()
            # A save that a later one has overtaken counts as overwritten by it.
            replaced, tickets = self._replaces(metadata), _committed.setdefault(self.path.resolve(), {})
            if all(tickets.get(name, -1) < ticket for name in replaced):
                self._publish(metadata, save_id)
                tickets.update(dict.fromkeys(replaced, ticket))

    def _replaces(self, metadata: Metadata) -> set[str]:
        return {".metadata"}

    def _publish(self, metadata: Metadata, save_id: str) -> None:
        with open(draft := draft_of(self.path / ".metadata", save_id), "wb") as file:
            pickle.dump(metadata, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.path / ".metadata")
        for name in os.listdir(self.path):
            if (found := _DATA_FILE.fullmatch(name)) and not found[1]:  # PyTorch's
                (self.path / name).unlink(missing_ok=True)

    def _remove_leftovers(self) -> None:
        """Of saves that have ended: those that failed, and those that were replaced."""
        ended = [
            name
            for name in os.listdir(self.path)
            if (found := _DATA_FILE.fullmatch(name) or _DRAFT.fullmatch(name) or _SAVE_LOCK.fullmatch(name))
            and found[1]
            and clear_abandoned(self._lock_of(found[1]))
        ]
        try:  # only now, since a save commits before it ends
            kept = {place.relative_path for place in FileSystemReader(self.path).read_metadata().storage_data.values()}
        except FileNotFoundError:
            kept = set()
        except (pickle.UnpicklingError, EOFError):  # so which files it needs is unknown
            return
        for name in set(ended) - kept:
            (self.path / name).unlink(missing_ok=True)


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
