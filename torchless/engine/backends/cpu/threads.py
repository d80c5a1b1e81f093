"""One pool of threads for all CPU kernels and BLAS calls.

Work is handed over in native code, so a hand-over takes no lock and no GIL. A worker spins for a few milliseconds after
its last chunk and then sleeps. The caller takes chunks too, and never waits for a worker to wake.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable
from typing import Any

from tinygrad.helpers import NUM_CPU_THREADS

from torchless.engine.codegen import llvm

_SPINS = 150_000
_STACK_BYTES = 16 << 20  # whatever size the program has set for its own threads

# The shared state, in cells of 8 bytes. Counters that different threads write have a cache line each.
#   0 kernel   1 arguments   2 items   3 chunks   4 owned   16 unclaimed chunks   32 finished chunks
# A thread claims a chunk before it reads the job, and the job cannot change while that chunk is unfinished.
_SOURCE = """
define {abi}void @pool(ptr %state, ptr %kernel, ptr %arguments, i64 %items, i64 %chunks) {attributes} {{
start:
  %owned = getelementptr i64, ptr %state, i64 4
  %unclaimed = getelementptr i64, ptr %state, i64 16
  %finished = getelementptr i64, ptr %state, i64 32
  %is_worker = icmp eq ptr %kernel, null
  br i1 %is_worker, label %serve, label %acquire
serve:
  %idle = phi i64 [0, %start], [%idle_next, %serve]
  %worked = call i1 @take(ptr %state)
  {pause}
  %idle_more = add i64 %idle, 1
  %idle_next = select i1 %worked, i64 0, i64 %idle_more
  %patient = icmp ult i64 %idle_next, %items
  br i1 %patient, label %serve, label %done
acquire:
  %was_owned = atomicrmw xchg ptr %owned, i64 1 acquire
  %free = icmp eq i64 %was_owned, 0
  br i1 %free, label %publish, label %alone
alone:
  call {abi}void %kernel(ptr %arguments, i64 0, i64 %items)
  br label %done
publish:
  %job0 = insertvalue {{ptr, ptr, i64, i64}} poison, ptr %kernel, 0
  %job1 = insertvalue {{ptr, ptr, i64, i64}} %job0, ptr %arguments, 1
  %job2 = insertvalue {{ptr, ptr, i64, i64}} %job1, i64 %items, 2
  %job = insertvalue {{ptr, ptr, i64, i64}} %job2, i64 %chunks, 3
  store {{ptr, ptr, i64, i64}} %job, ptr %state
  store atomic i64 0, ptr %finished monotonic, align 8
  store atomic i64 %chunks, ptr %unclaimed release, align 8
  br label %help
help:
  call i1 @take(ptr %state)
  {pause}
  %count = load atomic i64, ptr %finished acquire, align 8
  %complete = icmp eq i64 %count, %chunks
  br i1 %complete, label %release, label %help
release:
  store atomic i64 0, ptr %owned release, align 8
  br label %done
done:
  ret void
}}

define internal i1 @take(ptr %state) alwaysinline {attributes} {{
start:
  %unclaimed = getelementptr i64, ptr %state, i64 16
  %left = load atomic i64, ptr %unclaimed monotonic, align 8
  %any = icmp sgt i64 %left, 0
  br i1 %any, label %claim, label %nothing
claim:
  %fewer = sub i64 %left, 1
  %swap = cmpxchg ptr %unclaimed, i64 %left, i64 %fewer acquire monotonic
  %won = extractvalue {{i64, i1}} %swap, 1
  br i1 %won, label %run, label %nothing
run:
  %job = load {{ptr, ptr, i64, i64}}, ptr %state
  %kernel = extractvalue {{ptr, ptr, i64, i64}} %job, 0
  %arguments = extractvalue {{ptr, ptr, i64, i64}} %job, 1
  %items = extractvalue {{ptr, ptr, i64, i64}} %job, 2
  %chunks = extractvalue {{ptr, ptr, i64, i64}} %job, 3
  %chunk = sub i64 %chunks, %left
  %before = mul i64 %chunk, %items
  %after = add i64 %before, %items
  %first = udiv i64 %before, %chunks
  %end = udiv i64 %after, %chunks
  call {abi}void %kernel(ptr %arguments, i64 %first, i64 %end)
  %finished = getelementptr i64, ptr %state, i64 32
  atomicrmw add ptr %finished, i64 1 release
  ret i1 true
nothing:
  ret i1 false
}}
""".format(
    abi=llvm.ABI,
    attributes=llvm.ATTRIBUTES,
    pause="call void @llvm.x86.sse2.pause()" if llvm.IS_X86 else "call void @llvm.aarch64.hint(i32 1)",
)
_Native = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)


def _default_count() -> int:
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if not requested.isdecimal() or not int(requested):
        return int(NUM_CPU_THREADS.value)
    return min(int(requested), os.cpu_count() or 1)  # as PyTorch does: more would spin against each other


class Pool:
    def __init__(self, load: Callable[[str], int]) -> None:
        self.count = _default_count()
        self._load = load
        self._native: Callable[..., None] | None = None
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._state = (ctypes.c_int64 * 48)()
        llvm.keep_forever(self._state)
        self._workers = 0
        self._sleepers: list[threading.Lock] = []
        self._resizing = threading.Lock()

    def run(self, kernel: int, arguments: bytes, items: int, chunks_per_thread: int) -> None:
        if self._sleepers or self._workers != self.count - 1 or self._native is None:
            self.ready()
        self._native(self._state, kernel, arguments, items, min(items, self.count * chunks_per_thread))  # type: ignore[misc]

    def ready(self) -> tuple[Any, Any, int]:
        """Wake the workers. Returns the native function that hands them a kernel, its state, and how many share it."""
        if self._workers != self.count - 1 or self._native is None:
            self._resize()
        while self._sleepers:
            try:
                self._sleepers.pop().release()
            except IndexError:  # another caller woke the last one
                break
        return self._native, self._state, self.count

    def _resize(self) -> None:
        with self._resizing:
            self._native = self._native or _Native(self._load(_SOURCE))
            self._workers, self._generation = self.count - 1, object()
            previous = threading.stack_size(_STACK_BYTES)
            try:
                for _ in range(self._workers):
                    threading.Thread(
                        target=self._serve, args=(self._generation,), name="torchless", daemon=True
                    ).start()
            finally:
                threading.stack_size(previous)

    def _serve(self, generation: object) -> None:
        assert self._native is not None
        alarm = threading.Lock()
        alarm.acquire()
        while generation is self._generation:
            self._native(self._state, None, None, _SPINS, 0)
            self._sleepers.append(alarm)
            alarm.acquire()
