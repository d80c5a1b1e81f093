"""Reads the zip and legacy formats. Nothing is allocated that the file is too short to fill."""

import contextlib
import io
import pickle
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

from torch.serialization._allowed import Refusal, WeightsUnpickler
from torch.serialization._locations import MAP_LOCATION, restore
from torch.serialization._writing import MAGIC_NUMBER, PROTOCOL_VERSION
from torch.storage import NAMED_TYPES, TypedStorage, UntypedStorage
from torchless.core.lazy import fusion
from torchless.core.primitives import untyped_storage
from torchless.core.tensor import dtypes
from torchless.errors import UnsupportedError

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ZIP_MAGIC = b"PK\x03\x04"
_BEST_COMPRESSION = 1032  # that deflate can reach
_CHUNK = 1 << 24
_OTHER_KINDS = {"_rebuild_sparse_tensor": "sparse", "_rebuild_nested_tensor": "nested", "_rebuild_qtensor": "quantised"}
_SYMPTOMS = (
    *(ArithmeticError, AttributeError, LookupError, OSError, TypeError, ValueError),
    *(NotImplementedError, AssertionError, struct.error, zipfile.BadZipFile, zlib.error),
)


class DamagedFile(RuntimeError):
    def __init__(self, cause: object) -> None:
        super().__init__(f"torch.load failed: the file is truncated or corrupt ({cause})")


@contextlib.contextmanager
def _blaming_the_file() -> Iterator[None]:
    try:
        yield
    except (UnsupportedError, Refusal):
        raise
    except (*_SYMPTOMS, EOFError, pickle.UnpicklingError) as error:
        raise DamagedFile(f"{type(error).__name__}: {error}") from error


class _Window:
    """A stream that knows where it ends, so that a damaged length cannot ask for more."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream, self.readline, start = stream, stream.readline, stream.tell()
        stream.seek(0, io.SEEK_END)
        self.end = stream.tell()
        stream.seek(start)

    def left(self) -> int:
        return self.end - self.stream.tell()

    def read(self, count: int) -> bytes:
        if count > self.left():
            raise DamagedFile(f"{count} more bytes were expected, and {self.left()} are left")
        return self.stream.read(count)


def _fill(storage: UntypedStorage, stream: Any) -> None:
    if storage.device.type == "meta":
        stream.seek(storage.nbytes(), io.SEEK_CUR)
    elif storage.device.type != "cpu":
        _fill(staged := UntypedStorage(storage.nbytes()), stream)
        storage.copy_(staged)
    else:
        space = fusion.writable(storage._storage).array[: storage.nbytes()].data
        while space:
            if not (count := stream.readinto(space[:_CHUNK])):
                raise DamagedFile(f"the last {len(space)} bytes of a storage are missing")
            space = space[count:]


class _Reader:
    """`trusted` is the pickle module to use, or None for weights only."""

    def __init__(self, stream: IO[bytes], map_location: MAP_LOCATION, trusted: Any, options: dict[str, Any]) -> None:
        self._window, self._map_location, self._trusted, self._options = _Window(stream), map_location, trusted, options
        self._storages: dict[str, TypedStorage] = {}

    def _unpickle(self, stream: Any) -> Any:
        base = WeightsUnpickler if self._trusted is None else self._trusted.Unpickler

        def find_class(unpickler: Any, module: str, name: str) -> Any:
            if module == "torch._utils" and name in _OTHER_KINDS:
                raise UnsupportedError(
                    f"This file holds {_OTHER_KINDS[name]} tensors. With PyTorch, make them dense and save it again."
                )
            return base.find_class(unpickler, module, name)

        methods = {"find_class": find_class, "persistent_load": staticmethod(self._persistent_load)}
        unpickler = type("Unpickler", (base,), methods)
        if self._trusted is not None:  # errors may come from the user's own classes, so they pass unchanged
            return unpickler(stream, **self._options).load()
        with _blaming_the_file():
            return unpickler(_Window(stream), **self._options).load()

    def _persistent_load(self, name: Any) -> Any:
        tag, *details = (item.decode() if isinstance(item, bytes) else item for item in name[:6])
        if tag == "module" and self._trusted is not None:
            return details[0]  # a class, followed by its source
        kind, key, location, count, *view = details
        if tag != "storage" or (kind is not UntypedStorage and kind not in NAMED_TYPES.values()):
            raise DamagedFile("a storage is not named as one")
        if type(count) is not int or count < 0 or type(key) is not str or type(location) is not str:
            raise DamagedFile("a storage's key, device or size is not valid")
        if any(view):
            raise UnsupportedError(
                "This file has views of storages, from before PyTorch 0.4. Save it again with PyTorch."
            )
        dtype = getattr(kind, "dtype", dtypes.uint8)
        if key not in self._storages:
            storage = restore(self._storage(key, count * dtype.itemsize), location, self._map_location)
            self._storages[key] = TypedStorage(wrap_storage=storage, dtype=dtype)
        found = self._storages[key]
        return found if found.dtype is dtype else TypedStorage(wrap_storage=found.untyped(), dtype=dtype)

    def _storage(self, key: str, nbytes: int) -> UntypedStorage:
        raise NotImplementedError


class _ZipReader(_Reader):
    def read(self, mapped: bool) -> Any:
        stream, size = self._window.stream, self._window.end
        with _blaming_the_file():
            self._archive = zipfile.ZipFile(stream)
        records = self._archive.infolist()
        self._records = {record.filename.partition("/")[2]: record for record in records}
        if "constants.pkl" in self._records:
            raise UnsupportedError(
                "This file is a TorchScript archive, which holds a program for PyTorch's own interpreter. "
                "With PyTorch, save torch.jit.load(file).state_dict() and load that."
            )
        if "data.pkl" not in self._records:
            raise RuntimeError("torch.load failed: the file is a zip archive, but no checkpoint: it has no data.pkl")
        if sum(record.compress_size for record in records) > size:
            raise DamagedFile(f"its records claim more than the file's {size} bytes")
        if "byteorder" in self._records and self._text("byteorder") == b"big":
            raise UnsupportedError("This file is big-endian. Load it with PyTorch and save it again.")
        self._mapping = memoryview(untyped_storage.map_file(stream.fileno(), size)) if mapped else None
        return self._unpickle(io.BytesIO(self._text("data.pkl")))

    def _open(self, record: zipfile.ZipInfo) -> IO[bytes]:
        """A stream at the start of the record's bytes."""
        if record.compress_type != zipfile.ZIP_STORED:
            most = record.compress_size * _BEST_COMPRESSION
            if record.compress_type != zipfile.ZIP_DEFLATED or record.file_size > most:
                raise DamagedFile(f"{record.filename} claims a compression that is not possible")
            return self._archive.open(record)
        self._window.stream.seek(record.header_offset)
        magic, *lengths = _LOCAL_HEADER.unpack(self._window.read(_LOCAL_HEADER.size))
        self._window.read(sum(lengths))
        if magic != _ZIP_MAGIC or record.file_size > min(record.compress_size, self._window.left()):
            raise DamagedFile(f"{record.filename} reaches outside the file")
        return self._window.stream

    def _text(self, name: str) -> bytes:
        with _blaming_the_file():
            return self._open(self._records[name]).read(self._records[name].file_size)

    def _storage(self, key: str, nbytes: int) -> UntypedStorage:
        if (record := self._records.get(f"data/{key}")) is None:
            raise DamagedFile(f"the record data/{key} is missing")
        if record.file_size < nbytes:
            raise DamagedFile(f"a storage of {nbytes} bytes reaches outside its record of {record.file_size}")
        with _blaming_the_file():
            stream = self._open(record)
            if self._mapping is not None and stream is self._window.stream:
                return untyped_storage.on_memory(self._mapping[stream.tell() :][:nbytes])
            storage = UntypedStorage(nbytes, device="meta" if str(self._map_location) == "meta" else "cpu")
            _fill(storage, stream)
        return storage


class _LegacyReader(_Reader):
    """The bytes follow the pickle, so storages are placed first and filled afterwards."""

    _claimed = 0

    def read(self) -> Any:
        stream = self._window.stream
        if self._unpickle(stream) != MAGIC_NUMBER or self._unpickle(stream) != PROTOCOL_VERSION:
            raise RuntimeError("Invalid magic number: the file is a pickle that torch.save did not write, or corrupt")
        self._unpickle(stream)  # a description of the machine, which the format does not depend on
        result, keys = self._unpickle(stream), self._unpickle(stream)
        if not isinstance(keys, list) or sorted(keys, key=str) != sorted(self._storages):
            raise DamagedFile("its list of storages does not match its tensors")
        for storage in map(self._storages.__getitem__, keys):
            if int.from_bytes(self._window.read(8), "little") != storage.size():
                raise DamagedFile("a storage has the wrong size")
            _fill(storage.untyped(), stream)
        return result

    def _storage(self, key: str, nbytes: int) -> UntypedStorage:
        self._claimed += nbytes
        if self._claimed > self._window.end:
            raise DamagedFile(f"storages of {self._claimed} bytes reach outside the file of {self._window.end}")
        return UntypedStorage(nbytes)


def _other_format(head: bytes) -> str | None:
    """What a file is, if its first bytes show that it is no checkpoint."""
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    if head[8:10] in (b'{"', b"{}") and head[4:8] == bytes(4):
        return "a safetensors file. Read it with safetensors.torch.load_file"
    if text.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer, not the weights themselves. Fetch them with `git lfs pull`"
    if text.startswith(b"<"):
        return "an HTML or XML page, probably a server's error message. Download it again"
    if text.startswith(b"{"):
        return "JSON text, perhaps a server's error message"
    if head.startswith(b"GGUF"):
        return "a GGUF file"
    if head.startswith(b"\x1f\x8b"):
        return "compressed with gzip. Unpack it first"
    return "a tar archive. Unpack it first" if head[257:262] == b"ustar" else None


def read(stream: IO[bytes], map_location: MAP_LOCATION, trusted: Any, mapped: bool, options: dict[str, Any]) -> Any:
    if not hasattr(stream, "seek"):
        raise AttributeError("torch.load needs a stream that can seek. Read it into io.BytesIO first.")
    start, head = stream.tell(), stream.read(512)
    stream.seek(start)
    if not head:
        raise EOFError("torch.load failed: the file is empty")
    if head.startswith(_ZIP_MAGIC):
        return _ZipReader(stream, map_location, trusted, options).read(mapped)
    if cause := _other_format(head):
        raise pickle.UnpicklingError(f"torch.load failed: the file is {cause}.")
    if mapped:
        raise RuntimeError(
            "mmap can only be used with files saved with `torch.save(_use_new_zipfile_serialization=True)`"
        )
    return _LegacyReader(stream, map_location, trusted, options).read()
