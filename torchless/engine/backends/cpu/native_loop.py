"""Runs many CPU kernels in one native call."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

from torchless.engine.backends.cpu import blas
from torchless.engine.backends.cpu.threads import Pool
from torchless.engine.codegen import llvm
from torchless.engine.runtime.records import Packer

_THREADS, _BLAS = 1, 2
_MOST_LAUNCHES, _MOST_WORK = 256, 1 << 27  # in one call. Idle threads fall asleep, and only a new call wakes them

# A record: the kernel, its items, its chunks for each thread (0 for the caller alone), its length and the arguments.
_SOURCE = """
define {abi}i64 @each(ptr %records, i64 %count, ptr %flag, ptr %pool, ptr %state, i64 %threads) {attributes} {{
start:
  br label %next
next:
  %record = phi ptr [%records, %start], [%following, %ran]
  %at = phi i64 [0, %start], [%after, %ran]
  %head = load {head}, ptr %record
  %kernel = extractvalue {head} %head, 0
  %items = extractvalue {head} %head, 1
  %each = extractvalue {head} %head, 2
  %length = extractvalue {head} %head, 3
  %arguments = getelementptr {head}, ptr %record, i64 1
  %wanted = mul i64 %each, %threads
  %is_alone = icmp eq i64 %wanted, 0
  br i1 %is_alone, label %alone, label %shared
alone:
  call {abi}void %kernel(ptr %arguments, i64 0, i64 %items)
  br label %ran
shared:
  %fewer = icmp ult i64 %items, %wanted
  %chunks = select i1 %fewer, i64 %items, i64 %wanted
  call {abi}void %pool(ptr %state, ptr %kernel, ptr %arguments, i64 %items, i64 %chunks)
  br label %ran
ran:
  %following = getelementptr i8, ptr %record, i64 %length
  %after = add i64 %at, 1
  %raised = load volatile i64, ptr %flag
  %is_sound = icmp eq i64 %raised, 0
  %any = icmp ult i64 %after, %count
  %more = and i1 %is_sound, %any
  br i1 %more, label %next, label %done
done:
  ret i64 %after
}}
""".format(abi=llvm.ABI, attributes=llvm.ATTRIBUTES, head="{ptr, i64, i64, i64}")
_Native = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_int64, *[ctypes.c_void_p] * 3, ctypes.c_int64)
_NEVER_RAISED = ctypes.c_int64(0)


class Loop:
    def __init__(self, load: Callable[[str], int], pool: Pool) -> None:
        self._load, self._pool = load, pool

    @functools.cached_property
    def _native(self) -> Any:
        return _Native(self._load(_SOURCE))

    def packer(
        self, kernel: int, items: int, letters: str, fixed: bytes, chunks: int, work: int, by_blas: bool
    ) -> Packer:
        """`fixed` follows the arguments that `letters` describes. `chunks` are for each thread, or 0 for no threads."""
        varying, chunks = struct.Struct(letters.replace("f", "d")), chunks if items > 1 else 0
        head = struct.pack("Pqqq", kernel, items, chunks, 32 + varying.size + len(fixed))
        needs, share = _THREADS * bool(chunks) | _BLAS * by_blas, max(1 / _MOST_LAUNCHES, work / _MOST_WORK)
        return Packer(lambda *arguments: head + varying.pack(*arguments) + fixed, self._run, needs, share)

    def _run(self, records: Sequence[bytes], needs: int, flag: int) -> int:
        threads = self._pool.ready() if needs & _THREADS and self._pool.count > 1 else (None, None, 0)
        with (needs & _BLAS and blas.find()) or contextlib.nullcontext():
            return int(self._native(b"".join(records), len(records), flag or ctypes.addressof(_NEVER_RAISED), *threads))
