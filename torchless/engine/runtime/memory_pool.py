"""Blocks of device memory, and the pool that reuses them."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any

_NOTHING_TO_DO = tuple  # a function that runs no Python code
_LARGEST_LISTED, _LONGEST_FREE_LIST, _MOST_LISTED_BYTES = 1 << 15, 128, 16 << 20
_BYTES_PER_PLACE = 1 << 17  # in a queue of returned blocks that is bounded


class Block:
    """`handle` is what a kernel takes: an address on the CPU. `owner` keeps the memory alive."""

    __slots__ = ("give_back", "handle", "owner", "size")

    def __init__(self, handle: Any, size: int, owner: Any = None) -> None:
        self.handle, self.size, self.owner = handle, size, owner
        self.give_back: Callable[[], object] = _NOTHING_TO_DO

    @property
    def array(self) -> Any:
        raise TypeError("only the CPU's memory can be read as an array")

    def share(self) -> None:
        """Called before outside code gets its address."""


@functools.lru_cache(4096)
def size_class(nbytes: int) -> int:
    """Round up by at most a sixteenth, so that sizes that keep changing still find blocks to reuse."""
    step = max(256, 1 << max(nbytes.bit_length() - 5, 0))
    return max(-(-nbytes // step) * step, step)


class MemoryPool:
    """Keeps freed blocks by size class. It takes no lock: each step is one operation on a list or a counter.

    A block's `give_back` runs no Python code, because a Ctrl-C that arrives inside a finalizer is lost. It only puts
    the block on a queue, which the pool drains when it is next used.

    Without `destroy`, a block is freed with its last reference. The queue is then bounded to `idle_limit` bytes, by
    giving a block one entry for each `_BYTES_PER_PLACE`, so that a deleted model is freed at once. A block that falls
    off the queue stays in both `allocated` and `reserved`, so only their difference is right.

    With `free_lists`, small blocks are not counted, and return to a list from which a caller may pop them directly.
    """

    def __init__(
        self,
        create: Callable[[int], Block],
        destroy: Callable[[Block], None] | None,
        idle_limit: float = math.inf,
        free_lists: bool = False,
    ) -> None:
        self._free_lists: dict[int, deque[Block]] = {}
        self._largest_listed = _LARGEST_LISTED if free_lists else 0
        self._create, self._destroy, self._idle_limit = create, destroy, idle_limit
        self._idle: OrderedDict[int, list[Block]] = OrderedDict()
        self._returned: deque[Block | None] = deque(maxlen=None if destroy else int(idle_limit // _BYTES_PER_PLACE))
        self._allocated = self.reserved = self.peak_allocated = self.peak_reserved = 0
        self.limit = math.inf  # on `reserved`

    @property
    def allocated(self) -> int:
        self._collect()
        return self._allocated

    def free_list(self, nbytes: int) -> deque[Block] | tuple[()]:
        """Idle blocks that are large enough. There are never any for a size that has no free list."""
        size = size_class(nbytes)
        return self._free_lists.setdefault(size, deque()) if size <= self._largest_listed else ()

    def allocate(self, nbytes: int) -> Block:
        """Raises MemoryError when the device has no room even without the idle blocks."""
        if self._returned:
            self._collect()
        if (size := size_class(nbytes)) <= self._largest_listed:
            return self._small_block(size)
        try:
            block = self._idle[size].pop()
        except (KeyError, IndexError):
            block = self._slightly_larger(size) or self._grow(size)
            size = block.size
        # An iterator works once and then drops its list, which breaks the reference cycle through the block.
        places = [block] + [None] * min(size // _BYTES_PER_PLACE, self._returned.maxlen or 0)
        block.give_back = functools.partial(self._returned.extend, iter(places))
        self._allocated = allocated = self._allocated + size
        if allocated > self.peak_allocated:
            self.peak_allocated = allocated
        return block

    def _slightly_larger(self, size: int) -> Block | None:
        """An idle block of the next size class. Not where programs can see how many bytes were allocated."""
        with contextlib.suppress(KeyError, IndexError):
            return None if self._destroy else self._idle[size_class(size + 1)].pop()
        return None

    def _small_block(self, size: int) -> Block:
        free_list = self._free_lists.setdefault(size, deque())
        try:
            return free_list.pop()
        except IndexError:
            self._shorten_free_lists()
        if size == size_class(1):  # scalars take turns, so that Python seldom waits for a kernel that had the block
            blocks = [self._create(size) for _ in range(_LONGEST_FREE_LIST // 2)]
            for block in blocks:
                block.give_back = functools.partial(free_list.appendleft, block)
            free_list += blocks[1:]
            return blocks[0]
        block = self._create(size)
        block.give_back = functools.partial(free_list.append, block)
        return block

    def _shorten_free_lists(self) -> None:
        """Done before taking more memory, so that idle small blocks do not raise the peak."""
        sizes, free_lists = list(self._free_lists), list(self._free_lists.values())
        is_crowded = sum(map(operator.mul, sizes, map(len, free_lists))) > _MOST_LISTED_BYTES
        kept = _LONGEST_FREE_LIST // 8 if is_crowded else _LONGEST_FREE_LIST
        for free_list in free_lists:
            while len(free_list) > kept:
                try:
                    free_list.pop().give_back = _NOTHING_TO_DO
                except IndexError:  # other threads emptied it
                    break

    def _collect(self) -> None:
        returned = self._returned
        while returned:
            try:
                block = returned.pop()
            except IndexError:  # another thread took it
                break
            if block is not None:
                self._allocated -= block.size
                self._idle[block.size].append(block)
        if self.reserved - self._allocated > self._idle_limit:
            self._free_idle(self._idle_limit * 0.75)

    def disown(self, block: Block) -> None:
        """Stop accounting for a block that others may go on using; it is freed with its last reference."""
        is_counted = block.give_back is not _NOTHING_TO_DO and block.size > self._largest_listed
        block.give_back = _NOTHING_TO_DO
        if is_counted:
            self._allocated -= block.size
            self.reserved -= block.size

    def trim(self) -> None:
        self._collect()
        self._free_idle(0)

    def _free_idle(self, keep: float) -> None:
        """Free idle blocks, first of the sizes that least recently needed a new block."""
        for blocks in list(self._idle.values()):
            while blocks and self.reserved - self._allocated > keep:
                try:
                    block = blocks.pop()
                except IndexError:  # another thread took it
                    break
                self.reserved -= block.size
                if self._destroy:
                    self._destroy(block)

    def _grow(self, size: int) -> Block:
        self._shorten_free_lists()
        self._idle.setdefault(size, [])
        self._idle.move_to_end(size)
        return self._reserve(size)

    def _reserve(self, size: int) -> Block:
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
