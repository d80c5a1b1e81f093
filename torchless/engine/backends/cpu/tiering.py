"""Tiered compilation: a new kernel starts as unoptimised code, which takes a twentieth of the time to compile.

Background threads optimise it later, and only that result is cached. Both tiers compute the same values, because a
kernel whose sums LLVM may regroup is optimised at once.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import math
import os
import sys
import threading
import time

from torchless.engine import signals
from torchless.engine.backends.cpu.threads import ThreadPool, start_thread
from torchless.engine.codegen import llvm
from torchless.engine.environment import fork_safe_lock
from torchless.engine.runtime import cache, progress
from torchless.engine.runtime.totals import totals

# For each line of a kernel's source, optimising takes about as long as this much unoptimised work, or this many cycles.
_WORK_PER_LINE, _CYCLES_PER_LINE = 20_000, 600_000
_POLL_SECONDS, _MOST_THREADS = 0.02, 8
# The heat that is worth a thread, up to so many seconds after the last new kernel. Later, any is. While kernels are
# being traced the other cores are mostly idle, and just after that the program has work for them.
_LEAST_HEATS = {0.25: 0.04, 5.0: 0.25}
_HOT = 0.5  # from which a launch helps
_NEVER = 1 << 62

# The cell after a kernel's own has the address of its `_Slot`.
_FORWARDER = """
define {abi}void @forward(ptr %cells, i64 %first, i64 %end) {attributes} {{
  %cell = getelementptr i64, ptr %cells, i64 {position}
  %slot = load ptr, ptr %cell, align 1
  %kernel = load atomic ptr, ptr %slot acquire, align 8
  %cycles = getelementptr i64, ptr %slot, i64 1
  %flag = getelementptr i64, ptr %slot, i64 2
  %is_final = load volatile i1, ptr %flag
  br i1 %is_final, label %plain, label %timed
plain:
  call {abi}void %kernel(ptr %cells, i64 %first, i64 %end)
  ret void
timed:
  %began = call i64 @llvm.readcyclecounter()
  call {abi}void %kernel(ptr %cells, i64 %first, i64 %end)
  %ended = call i64 @llvm.readcyclecounter()
  %spent = sub i64 %ended, %began
  %so_far = atomicrmw add ptr %cycles, i64 %spent monotonic
  %limit_cell = getelementptr i64, ptr %slot, i64 3
  %limit = load volatile i64, ptr %limit_cell
  %is_hot = icmp sgt i64 %so_far, %limit
  br i1 %is_hot, label %ring, label %done
ring:
  %alarm_cell = getelementptr i64, ptr %slot, i64 4
  %alarm = load ptr, ptr %alarm_cell
  store volatile i64 1, ptr %alarm
  br label %done
done:
  ret void
}}
"""


class _Slot(ctypes.Structure):
    """Beyond `limit` cycles, each run of the kernel sets the cell that `alarm` points to."""

    _fields_ = tuple((name, ctypes.c_int64) for name in ("address", "cycles", "is_final", "limit", "alarm"))


@functools.cache
def _forwarder(position: int) -> int:
    with signals.held():
        source = _FORWARDER.format(abi=llvm.ABI, attributes=llvm.ATTRIBUTES, position=position)
        return llvm.load(llvm.compile_unoptimised(source))


class TieredKernel:
    """One that was not in the cache, where it belongs under `key`."""

    def __init__(self, source: str, key: str, optimiser: Optimiser) -> None:
        self._source, self._key, self._lines, self._optimiser = source, key, source.count("\n"), optimiser
        self._slot = _Slot(limit=int(min(_HOT * _CYCLES_PER_LINE * self._lines, _NEVER)), alarm=optimiser.alarm)
        llvm.keep_forever(self._slot)
        llvm.loader()
        totals.compiled += 1

    def entry(self, cells: int, work: int) -> tuple[int, list[int]]:
        """The function for launches with that many cells and that much work, and the cells that it needs besides."""
        began, slot, optimiser = time.perf_counter(), self._slot, self._optimiser
        if not slot.is_final:
            is_heavy = work > _WORK_PER_LINE * self._lines or not optimiser.is_open
            if is_heavy or not slot.address:
                optimiser.hold_back()
                with progress.waiting_for_compiler(), signals.held(), _compiling:
                    self.optimise() if is_heavy else self._compile_unoptimised()
        found = (slot.address, []) if slot.is_final else (_forwarder(cells), [ctypes.addressof(slot)])
        totals.build_seconds += time.perf_counter() - began
        return found

    def _compile_unoptimised(self) -> None:
        if not self._slot.address:  # or another thread came first
            self._slot.address = llvm.load(llvm.compile_unoptimised(self._source))
            self._optimiser.submit(self)

    def optimise(self) -> None:
        """Two threads may do so at once, which is rare, and spares them waiting for each other."""
        if not self._slot.is_final:
            self._slot.limit = _NEVER
            binary = cache.cached(self._key, lambda: llvm.CpuRenderer.compiler.compile(self._source))
            self._slot.address, self._slot.is_final = llvm.load(binary), True

    def heat(self) -> float:
        """The time that it has run for, over the time that optimising would take."""
        return float(self._slot.cycles / (_CYCLES_PER_LINE * self._lines))


class Optimiser:
    """Takes the hottest kernel first, on cores that it borrows from the pool."""

    def __init__(self, pool: ThreadPool) -> None:
        # Arm has no cycle counter that a program may read.
        self.is_open = llvm.IS_X86 and os.environ.get("TORCHLESS_TIERED") != "0"
        self._pool, self.alarm, pool.on_alarm = pool, pool.alarm, self._help
        self._pending: set[TieredKernel] = set()  # that no thread has begun to optimise
        self._last_arrival = -math.inf
        self._threads: dict[int, threading.Thread] = {}  # by the position of their lock in `_at_work`
        atexit.register(self._close)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self.finish)

    def accepts(self, source: str) -> bool:
        """Without FMA instructions, an `a * b + c` that LLVM evaluates itself would round differently."""
        return self.is_open and llvm.has_fma() and "reassoc" not in source

    def hold_back(self) -> None:
        self._last_arrival = time.monotonic()

    def submit(self, kernel: TieredKernel) -> None:
        with _submitting:
            self._pending.add(kernel)
            if any(thread.is_alive() for thread in self._threads.values()) or self._add_thread():
                return
        self.finish()

    def _add_thread(self) -> bool:
        """One core is left to the program, unless it has no other."""
        with _submitting, contextlib.suppress(RuntimeError):  # the interpreter is exiting, or has no more threads
            for seat in range(min(max(self._pool.count - 1, 1), _MOST_THREADS)):
                if seat not in self._threads or not self._threads[seat].is_alive():
                    self._threads[seat] = start_thread(self._serve, seat)
                    return True
        return False

    def _any(self, least_heat: float) -> bool:
        return any(kernel.heat() >= least_heat for kernel in self._pending.copy())

    def _optimise_hottest(self) -> None:
        """The caller holds a lock that a fork waits for."""
        with _submitting:
            if (kernel := max(self._pending.copy(), key=TieredKernel.heat, default=None)) is None:
                return
            self._pending.discard(kernel)
            if self.is_open and self._any_due():
                self._add_thread()
        kernel.optimise()

    def _any_due(self) -> bool:
        quiet = time.monotonic() - self._last_arrival
        return self._any(next((heat for seconds, heat in _LEAST_HEATS.items() if quiet < seconds), 0))

    def _serve(self, seat: int) -> None:
        while True:
            if self._any_due():
                with self._pool.borrowed_core():
                    while self._any_due():
                        with _at_work[seat]:
                            self._optimise_hottest()
            with _submitting:
                if not self._pending or sum(thread.is_alive() for thread in self._threads.values()) > 1:
                    del self._threads[seat]
                    return
            time.sleep(_POLL_SECONDS)

    def _help(self, least_heat: float = _HOT) -> None:
        """The program's own cores gain more by optimising hot kernels than by running them."""
        while self._any(least_heat):
            with progress.waiting_for_compiler(), signals.held(), _compiling:
                self._optimise_hottest()

    def finish(self) -> None:
        """Optimise, and so cache, every kernel that has run."""
        self._last_arrival = -math.inf
        self._help(0)
        self._await_threads()

    @staticmethod
    def _await_threads() -> None:
        for lock in (*_at_work, _compiling):
            with lock:
                pass

    def _close(self) -> None:
        """The next run should compile nothing, but someone who pressed Ctrl-C wants this one to end."""
        try:
            if not isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
                self.finish()
        finally:
            self.is_open = False
            self._pending.clear()
            self._await_threads()  # LLVM must not be at work while the process frees its tables


_submitting, _compiling = fork_safe_lock(), fork_safe_lock()
_at_work = [fork_safe_lock() for _ in range(_MOST_THREADS)]
