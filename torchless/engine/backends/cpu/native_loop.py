"""Runs many CPU kernels in one native call."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torchless.engine.backends.cpu import kernel_queue
from torchless.engine.backends.cpu.threads import ThreadPool
from torchless.engine.codegen import llvm
from torchless.engine.runtime.records import PACKERS, Packer

_NEEDS_WORKERS = 1
_MOST_LAUNCHES, _MOST_WORK = 256, 1 << 27  # in one call. Idle threads fall asleep, and only a new call wakes them

_SOURCE = f"""
define {llvm.ABI}i64 @each(ptr %records, i64 %count, ptr %flag, ptr %state) {llvm.ATTRIBUTES} {{
start:
{kernel_queue.ADDRESSES}
  %routine = load ptr, ptr %pool
  br label %next
next:
  %record = phi ptr [%records, %start], [%following, %next]
  %at = phi i64 [0, %start], [%after, %next]
  call {llvm.ABI}i64 %routine(ptr %state, ptr %record, i64 {kernel_queue.RUN})
  %length_place = getelementptr i64, ptr %record, i64 3
  %length = load i64, ptr %length_place
  %following = getelementptr i8, ptr %record, i64 %length
  %after = add i64 %at, 1
  %raised = load volatile i64, ptr %flag
  %is_sound = icmp eq i64 %raised, 0
  %any = icmp ult i64 %after, %count
  %more = and i1 %is_sound, %any
  br i1 %more, label %next, label %end
end:
  ret i64 %after
}}
"""
_Native = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)
_NEVER_SET = ctypes.c_int64(0)


class Loop:
    def __init__(self, load: Callable[[str], int], pool: ThreadPool) -> None:
        self._load, self._pool = load, pool

    @functools.cached_property
    def _native(self) -> Any:
        return _Native(self._load(_SOURCE))

    def packer(self, head: bytes, letters: str, fixed: bytes, work: int, is_short: bool) -> Packer:
        """A record is `head`, the arguments that `letters` describes, and `fixed`."""
        varying = struct.Struct(letters.replace("f", "d"))
        needs, share = _NEEDS_WORKERS * (not is_short), max(1 / _MOST_LAUNCHES, work / _MOST_WORK)
        return Packer(lambda *arguments: head + varying.pack(*arguments) + fixed, self._run, needs, share)

    def _run(self, records: Sequence[bytes], needs: int, flag: int) -> int:
        return self.run_joined(b"".join(records), len(records), needs, flag)

    def run_joined(self, records: bytes, count: int, needs: int, flag: int) -> int:
        self._pool.ready(wakes=bool(needs & _NEEDS_WORKERS))
        return int(self._native(records, count, flag or ctypes.addressof(_NEVER_SET), self._pool.state))


Call = tuple[Callable[..., None], Sequence[Any], dict[int, int]]
"""A plan, its arguments, and for some of them the position of an address that each run adds."""


class Script:
    """Launches whose memory is somewhere else in each run."""

    def __init__(self, loop: Loop, calls: Sequence[Call]) -> None:
        self._loop, self._batches = loop, []
        records, cells = bytearray(), []
        picks: list[int] = []
        start = count = needs = 0
        share = 0.0
        for at, (plan, arguments, relative) in enumerate(calls, 1):
            packer, first = PACKERS[plan], (len(records) + kernel_queue.HEAD.size) // 8
            cells += [first + argument for argument in relative]
            picks += relative.values()
            records += packer.pack(*arguments)
            count, needs, share = count + 1, needs | packer.needs, share + packer.share
            if share >= 1 or at == len(calls):
                self._batches.append((slice(start, len(records)), count, needs))
                start, count, needs, share = len(records), 0, 0, 0.0
        self._records = np.frombuffer(records, np.int64)
        self._cells, self._picks = np.array(cells, np.intp), np.array(picks, np.intp)

    def run(self, addresses: list[int], flag: int) -> None:
        """It stops after a kernel that sets the flag at that address."""
        patched = self._records.copy()
        patched[self._cells] += np.array(addresses, np.int64)[self._picks]
        records = patched.tobytes()
        for part, count, needs in self._batches:
            if self._loop.run_joined(records[part], count, needs, flag) < count:
                break
