"""Blocks of ordinary memory. Kernels may still be at work on one after their launches have returned."""

from __future__ import annotations

import bisect
import threading
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from torchless.engine.runtime.memory_pool import Block

_ALIGNMENT = 64


class SharedAddress(int):
    """Of memory that outside code can reach. A launch that is given one returns only when its kernel is done."""

    __slots__ = ()


class HostBlock(Block):
    """Its `owner` is a flat array of its bytes."""

    __slots__ = ()
    finish_with: ClassVar[Callable[[int | None], None]]

    @property
    def array(self) -> np.ndarray:
        """Its bytes, which are the caller's to read and write until the next launch that uses them."""
        HostBlock.finish_with(self.handle if type(self.handle) is int else None)
        return self.owner

    def share(self) -> None:
        if type(self.handle) is int:
            address, self.handle = self.handle, SharedAddress(self.handle)
            HostBlock.finish_with(address)


def hold_memory_for(finish: Callable[[], Any]) -> None:
    """No block is freed under a kernel. A finalizer written in Python would swallow Ctrl-C."""
    HostBlock.__del__ = staticmethod(finish)  # type: ignore[attr-defined]


def _address(array: np.ndarray) -> int:
    return int(array.__array_interface__["data"][0])


def host_block(array: np.ndarray) -> HostBlock:
    """Wrap bytes that already exist."""
    return HostBlock(SharedAddress(_address(array)), array.nbytes, array)


def new_block(size: int) -> HostBlock:
    try:
        padded = np.empty(size + _ALIGNMENT, np.uint8)
    except (ValueError, OverflowError) as error:
        raise MemoryError(str(error)) from None
    address = _address(padded)
    skipped = -address % _ALIGNMENT
    return HostBlock(address + skipped, size, padded[skipped : skipped + size])


class PrivateMapping(HostBlock):
    """A file that only torchless has mapped, such as a checkpoint. Its parts are not shared until it or they are."""

    __slots__ = ("_lock", "_parts")

    def __init__(self, array: np.ndarray) -> None:
        super().__init__(SharedAddress(_address(array)), array.nbytes, array)
        self._parts: list[HostBlock] | None = []  # in order, and apart
        self._lock = threading.RLock()  # loaders cut it from several threads

    def share(self) -> None:
        with self._lock:
            parts, self._parts = self._parts, None
        for part in parts or ():
            part.share()

    def part(self, bounds: slice) -> HostBlock:
        with self._lock:
            return self._block_on(self.owner[bounds])

    def _block_on(self, array: np.ndarray) -> HostBlock:
        if (parts := self._parts) is not None and array.nbytes:
            start, end = _address(array), _address(array) + array.nbytes
            at = bisect.bisect_right(parts, start, key=lambda part: part.handle + part.size)
            if at == len(parts) or parts[at].handle >= end:
                parts.insert(at, part := HostBlock(start, array.nbytes, array))
                return part
            if (parts[at].handle, parts[at].size) == (start, array.nbytes):
                return parts[at]
            self.share()  # the queue tells blocks apart by their addresses
        return host_block(array)
