"""Reads the legacy format, from before PyTorch 1.6, and the tar format, from before 0.1.10."""

import io
import pickle
import struct
import tarfile
from typing import Any

from torch import _utils
from torch.serialization._reading import DamagedFile, Reader, Window, blaming_the_file, fill
from torch.serialization._survey import Global, Survey
from torch.serialization._writing import MAGIC_NUMBER, PROTOCOL_VERSION
from torch.storage import NAMED_TYPES, TypedStorage, UntypedStorage

_KINDS = {kind.__name__: kind for kind in (UntypedStorage, *NAMED_TYPES.values())}


class _OldReader(Reader):
    def _storage(self, key: str, nbytes: int) -> UntypedStorage:
        """The one at the window's position."""
        if nbytes > self._window.left():
            raise DamagedFile(f"a storage of {nbytes} bytes reaches outside the file")
        fill(storage := self._blank(nbytes), self._window.stream)
        return storage

    def _count(self) -> int:
        return int.from_bytes(self._window.read(8), "little")


class LegacyReader(_OldReader):
    """The bytes follow the pickle. They are read first, since an object may use a tensor while it is being rebuilt."""

    def read(self) -> Any:
        stream = self._window.stream
        if self._unpickle(stream) != MAGIC_NUMBER or self._unpickle(stream) != PROTOCOL_VERSION:
            raise RuntimeError("Invalid magic number: the file is a pickle that torch.save did not write, or corrupt")
        self._unpickle(stream)  # a description of the machine, which the format does not depend on
        start = stream.tell()
        with blaming_the_file():
            names = [name for name in Survey(self._window).persistent_ids if name[0] == "storage"]
            # Where a storage is named twice, the first naming holds.
            claims = {name[2]: (_KINDS[Global(*name[1]).name], *name[2:5]) for name in reversed(names)}
        length = stream.tell() - start
        stream.seek(start)
        pickled, keys = self._window.read(length), self._unpickle(stream)
        if not isinstance(keys, list) or sorted(keys, key=str) != sorted(claims, key=str):
            raise DamagedFile("its list of storages does not match its tensors")
        for key in keys:
            count = self._count()
            if len(self._named_storage(*claims[key])) != count:
                raise DamagedFile("a storage has the wrong size")
        self._window = Window(io.BytesIO())  # no storage is left to read
        return self._unpickle(io.BytesIO(pickled))


class TarReader(_OldReader):
    """Its members are read where they lie."""

    def read(self) -> Any:
        with blaming_the_file(), tarfile.open(fileobj=self._window.stream, mode="r:") as archive:
            members = {member.name: member for member in archive}
        if missing := sorted({"storages", "tensors", "pickle"} - members.keys()):
            if "sys_info" in members:
                raise DamagedFile(f"it has no member {missing[0]!r}")
            raise pickle.UnpicklingError(
                "torch.load failed: the file is a tar archive of other files. Unpack it first."
            )
        if self._trusted is None:
            raise RuntimeError(
                "This file is in PyTorch's legacy .tar format, which cannot be read with weights_only=True. "
                "If you trust its source, pass weights_only=False, which lets the file run any code."
            )
        self._objects: dict[Any, Any] = {}
        with blaming_the_file():
            self._enter(members["storages"])
            self._read_storages()
            self._enter(members["tensors"])
            for _ in range(self._next()):
                self._read_tensor()
            self._enter(members["pickle"])
        return self._next()

    def _enter(self, member: tarfile.TarInfo) -> None:
        if not member.isreg() or member.issparse():
            raise DamagedFile(f"its member {member.name!r} is no plain file")
        self._window.stream.seek(member.offset_data)
        self._window.end = member.offset_data + member.size

    def _next(self) -> Any:
        return self._unpickle(self._window.stream)

    def _read_storages(self) -> None:
        for _ in range(self._next()):
            key, location, kind = self._next()
            self._objects[key] = self._named_storage(kind, str(key), location, self._count())
        for key, whole, offset, count in self._next():
            self._objects[key] = self._part_of(self._objects[whole], key, offset, count)

    def _read_tensor(self) -> None:
        key, storage, _ = self._next()
        rank = self._count() & 0xFFFFFFFF  # the other four bytes were padding
        *numbers, offset = struct.unpack(f"<{2 * rank + 1}q", self._window.read(8 * (2 * rank + 1)))
        found: TypedStorage = self._objects[storage]
        self._objects[key] = _utils._rebuild_tensor(found, offset, numbers[:rank], numbers[rank:])

    def _persistent_load(self, name: Any) -> Any:
        return name[0] if isinstance(name, tuple) else self._objects[int(name)]  # a class comes with its source
