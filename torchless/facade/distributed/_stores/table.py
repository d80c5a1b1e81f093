"""The contents of a store, and the requests that read and change them. Both are lists of byte strings."""

import struct
import threading
from collections.abc import Sequence
from typing import BinaryIO

from torch.distributed._errors import DistStoreError

MAX_REQUEST_BYTES = 256 << 20
_LENGTH = struct.Struct("!I")


def framed(parts: Sequence[bytes]) -> bytes:
    if (size := sum(_LENGTH.size + len(part) for part in parts)) > MAX_REQUEST_BYTES:
        raise DistStoreError(f"A store moves at most {MAX_REQUEST_BYTES >> 20} MiB at a time, not {size >> 20}")
    return b"".join([_LENGTH.pack(size), *(_LENGTH.pack(len(part)) + part for part in parts)])


def read_frame(stream: BinaryIO) -> list[bytes]:
    """Raises EOFError if the stream ends first, and ValueError if it holds something else."""
    if len(header := stream.read(_LENGTH.size)) < _LENGTH.size:
        raise EOFError
    if (size := int.from_bytes(header)) > MAX_REQUEST_BYTES:
        raise ValueError("not a store's data")
    if len(body := stream.read(size)) < size:
        raise EOFError
    parts, end = [], 0
    while end < size:
        start = end + _LENGTH.size
        end = start + int.from_bytes(body[end:start])
        parts.append(body[start:end])
    if end > size:
        raise ValueError("not a store's data")
    return parts


class Table:
    def __init__(self) -> None:
        self._values: dict[bytes, bytes] = {}
        self._changed = threading.Condition()

    def answer(self, request: Sequence[bytes]) -> list[bytes]:
        """Raises ValueError for a request that makes no sense."""
        with self._changed:
            values = self._values
            match request:
                case [b"get" | b"check" as kind, seconds, *keys]:
                    if not self._changed.wait_for(lambda: all(key in values for key in keys), float(seconds)):
                        return []
                    return [b"found", *(values[key] for key in keys if kind == b"get")]
                case [b"keys"]:
                    return list(values)
                case [b"delete", key]:
                    return [] if values.pop(key, None) is None else [b"found"]
                case [b"set", key, value]:
                    values[key] = value
                case [b"append", key, value]:
                    values[key] = values.get(key, b"") + value
                case [b"add", key, amount]:
                    values[key] = b"%d" % (int(values.get(key, 0)) + int(amount))
                case [b"compare_set", key, expected, value]:
                    if values.get(key, b"") != expected:
                        return [values.get(key, expected)]
                    values[key] = value
                case _:
                    raise ValueError("unknown request")
            self._changed.notify_all()
            return [] if request[0] in (b"set", b"append") else [values[key]]
