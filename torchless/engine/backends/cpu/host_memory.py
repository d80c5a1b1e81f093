"""Blocks of ordinary memory. Kernels may still be at work on one after their launches have returned."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from torchless.engine.runtime.memory_pool import Block

_ALIGNMENT = 64
watchers: list[Callable[[Block], None]] = []
"""Told of each block whose bytes Python is about to touch, in any thread."""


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
        if watchers:
            for watch in watchers.copy():
                watch(self)
        HostBlock.finish_with(self.handle if type(self.handle) is int else None)
        return self.owner

    def share(self) -> None:
        if type(self.handle) is int:
            address, self.handle = self.handle, SharedAddress(self.handle)
            HostBlock.finish_with(address)


def hold_memory_for(finish: Callable[[], Any]) -> None:
    """Makes freeing a block wait for the queued kernels. `finish` is native: Python here would swallow Ctrl-C."""
    HostBlock.__del__ = staticmethod(finish)  # type: ignore[attr-defined]


def address_of(array: np.ndarray) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array.data))  # three times as fast
    except (TypeError, ValueError):  # it is read-only or empty
        return int(array.__array_interface__["data"][0])


def host_block(array: np.ndarray) -> HostBlock:
    """Wrap bytes that already exist."""
    return HostBlock(SharedAddress(address_of(array)), array.nbytes, array)


def new_block(size: int) -> HostBlock:
    try:
        padded = np.empty(size + _ALIGNMENT, np.uint8)
    except (ValueError, OverflowError) as error:
        raise MemoryError(str(error)) from None
    address = address_of(padded)
    skipped = -address % _ALIGNMENT
    return HostBlock(address + skipped, size, padded[skipped : skipped + size])
