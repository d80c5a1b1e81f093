"""One pool of threads for all CPU kernels and BLAS calls.

Work is handed over in native code, so a hand-over takes no lock and no GIL. A worker spins for a few milliseconds after
its last chunk and then sleeps. A thread that waits for a kernel takes chunks too, and never waits for a worker to wake.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from tinygrad.helpers import NUM_CPU_THREADS

from torchless.engine import signals
from torchless.engine.backends.cpu import kernel_queue
from torchless.engine.backends.cpu.kernel_queue import CELLS, LONGEST, RING
from torchless.engine.codegen import llvm
from torchless.engine.environment import fork_safe_lock

_STACK_BYTES = 16 << 20  # whatever size the program has set for its own threads
_sizing_stacks = fork_safe_lock()
_MAX_BACKLOG = 0 if os.environ.get("TORCHLESS_RUN_AHEAD") == "0" else 1 << 26  # about 10 ms of work
_DONE, _DEFERRED_END, _FIRST_BYTE = CELLS["done"], CELLS["deferred_end"], CELLS["ring"] * 8
_SIGNATURE = ctypes.c_int64, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64


def _default_count() -> int:
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if not requested.isdecimal() or not int(requested):
        return int(NUM_CPU_THREADS.value)
    return min(int(requested), os.cpu_count() or 1)  # as PyTorch does: more would spin against each other


def start_thread(target: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, name="torchless", daemon=True)
    with _sizing_stacks:
        previous = threading.stack_size(_STACK_BYTES)
        try:
            thread.start()
        finally:
            threading.stack_size(previous)
    return thread


class ThreadPool:
    """Once the native code is loaded, `on_loading` gets a `finish` that runs no Python, for use in finalizers."""

    def __init__(self, load: Callable[[str], int], on_loading: Callable[[Callable[[], Any]], None]) -> None:
        self.count, self._max_backlog = _default_count(), _MAX_BACKLOG
        self._load, self._on_loading = load, on_loading
        self._memory = bytearray(kernel_queue.STATE_BYTES + 64)
        first = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self.state, self._ring = first + -first % 64, _FIRST_BYTE + -first % 64
        self._cells = memoryview(self._memory).cast("q")[-first % 64 // 8 :]
        llvm.keep_forever(self._cells)
        self.alarm = self.state + 8 * CELLS["needs_wakeup"]  # once native code sets it, a launch calls `on_alarm`
        self.on_alarm: Callable[[], object] = tuple
        self._reset()
        atexit.register(self._stop_running_ahead)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self.finish, after_in_child=self._reset)

    def _reset(self) -> None:
        ctypes.memset(self.state, 0, _FIRST_BYTE)
        self._cells[CELLS["needs_wakeup"]] = 1
        self._workers = -1
        self._sleepers: list[threading.Lock] = []
        self._borrowers: list[threading.Event] = []  # for whom no worker has left yet
        self._resizing = threading.RLock()  # a finalizer may launch a kernel meanwhile

    @functools.cached_property
    def _native(self) -> Any:
        address = self._load(kernel_queue.SOURCE)
        keeping_gil = ctypes.PYFUNCTYPE(*_SIGNATURE)(address)
        self._on_loading(functools.partial(keeping_gil, self.state, None, kernel_queue.FINISH))
        return ctypes.CFUNCTYPE(*_SIGNATURE)(address)

    def set_count(self, count: int) -> None:
        self.count, self._cells[CELLS["needs_wakeup"]] = count, 1

    def finish(self) -> None:
        """Wait for every kernel whose launch has returned."""
        if self._cells[_DONE] < self._cells[_DEFERRED_END]:
            self._native(self.state, None, kernel_queue.FINISH)

    def finish_with(self, address: int | None) -> None:
        """`finish`, but only if a queued kernel has that address among its arguments. None stands for any."""
        if (done := self._cells[_DONE]) < (deferred_end := self._cells[_DEFERRED_END]):
            start, cell = done % RING, (address or 0).to_bytes(8, sys.byteorder)
            end, find, ring = start + deferred_end - done, self._memory.find, self._ring
            wrapped = end > RING and find(cell, ring, ring + end - RING) >= 0
            # Another thread may overwrite these records, but only after they have run, when no wait is needed.
            if address is None or wrapped or find(cell, ring + start, ring + min(end, RING + LONGEST)) >= 0:
                self.finish()

    def _stop_running_ahead(self) -> None:
        self._max_backlog = self._cells[CELLS["max_backlog"]] = 0
        self.finish()

    def ready(self, wakes: bool = True) -> None:
        """Start the workers, and wake them."""
        self.on_alarm()
        if self._workers != self.count - 1:
            self._resize()
        self._cells[CELLS["needs_wakeup"]] = not wakes
        while wakes and self._sleepers:
            try:
                self._sleepers.pop().release()
            except IndexError:  # another caller woke the last one
                break

    @contextlib.contextmanager
    def borrowed_core(self) -> Iterator[None]:
        """A worker rests meanwhile. If it shared a core, every launch could wait for its next time slice."""
        self._borrowers.append(returned := threading.Event())
        self._cells[CELLS["cores_wanted"]] = 1
        try:
            yield
        finally:
            returned.set()

    def _lend_core(self) -> bool:
        self._cells[CELLS["cores_wanted"]] = 0
        try:
            returned = self._borrowers.pop()
        except IndexError:
            return False
        if self._borrowers:
            self._cells[CELLS["cores_wanted"]] = 1
        returned.wait()
        return True

    def _resize(self) -> None:
        with self._resizing, signals.held():
            cells, self._generation = self._cells, object()
            cells[CELLS["threads"]], cells[CELLS["max_backlog"]] = self.count, self._max_backlog * (self.count > 1)
            cells[CELLS["pool"]] = ctypes.cast(self._native, ctypes.c_void_p).value or 0
            try:
                for _ in range(self.count - 1):
                    start_thread(self._serve, self._generation)
            except RuntimeError:  # the interpreter is exiting, or the system has no more threads: callers do the work
                cells[CELLS["max_backlog"]] = 0
            self._workers = self.count - 1

    def _serve(self, generation: object) -> None:
        wakeup = threading.Lock()
        wakeup.acquire()
        while generation is self._generation:
            self._native(self.state, None, kernel_queue.SERVE)
            if self._lend_core():
                continue
            self._sleepers.append(wakeup)
            self._cells[CELLS["needs_wakeup"]] = 1
            wakeup.acquire()
