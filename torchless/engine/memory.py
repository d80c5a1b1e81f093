"""Blocks of device memory, and the pool that reuses them."""

import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any


class Block:
    """`handle` is what a kernel takes: an address on the CPU, where `array` holds the same bytes."""

    __slots__ = ("array", "handle", "size")

    def __init__(self, handle: Any, size: int, array: Any = None) -> None:
        self.handle, self.size, self.array = handle, size, array


def _size_class(nbytes: int) -> int:
    """Round up by at most a sixteenth, so that sizes that keep changing still find blocks to reuse."""
    step = max(256, 1 << max(nbytes.bit_length() - 5, 0))
    return max(-(-nbytes // step) * step, step)


class MemoryPool:
    """Takes no lock: `release` runs from finalizers, and each step is one operation on a list or a counter."""

    def __init__(self, create: Callable[[int], Block], destroy: Callable[[Block], None], idle_limit: float) -> None:
        self._create, self._destroy, self._idle_limit = create, destroy, idle_limit
        self._idle: OrderedDict[int, list[Block]] = OrderedDict()
        self.allocated = self.reserved = self.peak_allocated = self.peak_reserved = 0
        self.limit = math.inf  # on `reserved`

    def allocate(self, nbytes: int) -> Block:
        """Raises MemoryError when the device has no room even without the idle blocks."""
        size = 256 if nbytes <= 256 else _size_class(nbytes)
        try:
            block = self._idle[size].pop()
        except (KeyError, IndexError):
            block = self._grow(size)
        self.allocated = allocated = self.allocated + size
        if allocated > self.peak_allocated:
            self.peak_allocated = allocated
        return block

    def release(self, block: Block) -> None:
        self.allocated -= block.size
        self._idle[block.size].append(block)
        if self.reserved - self.allocated > self._idle_limit:
            self.trim(self._idle_limit * 0.75)

    def disown(self, block: Block) -> None:
        """Stop accounting for a block that others may go on using; it is freed with its last reference."""
        self.allocated -= block.size
        self.reserved -= block.size

    def trim(self, keep: float = 0) -> None:
        """Free idle blocks, starting with the sizes that have not run short for longest."""
        for blocks in list(self._idle.values()):
            while blocks and self.reserved - self.allocated > keep:
                try:
                    block = blocks.pop()
                except IndexError:  # another thread took it
                    break
                self.reserved -= block.size
                self._destroy(block)

    def _grow(self, size: int) -> Block:
        self._idle.setdefault(size, [])
        self._idle.move_to_end(size)
        if self.reserved + size > self.limit:
            self.trim()
            if self.reserved + size > self.limit:
                raise MemoryError
        try:
            block = self._create(size)
        except MemoryError:
            self.trim()
            block = self._create(size)
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        return block
