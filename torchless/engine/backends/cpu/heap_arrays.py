"""Moves a kernel's large arrays to the heap. It runs on the caller's stack, which may be as small as 128 KiB."""

from __future__ import annotations

import ctypes
import re
import sys

from torchless.engine.codegen import llvm
from torchless.engine.codegen.source_edits import substituted

LARGEST_ON_STACK = 32 << 10
_ALL_ARRAYS = 2 << 20  # bytes, which few kernels exceed
_C_LIBRARY = ctypes.cdll.msvcrt if sys.platform == "win32" else ctypes.CDLL(None)
ROUTINES = [ctypes.cast(routine, ctypes.c_void_p).value for routine in (_C_LIBRARY.malloc, _C_LIBRARY.free)]
MARK = "  ; the heap's routines are {0} and {1}"
_MARKED = re.compile(MARK.format(r"(\S+)", r"(\S+)"))
_ARRAY = re.compile(r"(?m)^  (%\w+) = alloca \[(\d+) x (\w+)\].*$")
_BYTES = {"i1": 1, "i8": 1, "i16": 2, "half": 2, "bfloat": 2, "i32": 4, "float": 4, "i64": 8, "double": 8}


def warm_up() -> None:
    """glibc gives freed memory back to the system once it exceeds twice the largest block that was ever freed. Until
    that block is large, each launch would fault in its arrays' pages again.
    """
    allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(ROUTINES[0] or 0)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(ROUTINES[1] or 0)(allocate(_ALL_ARRAYS))


def moved(source: str) -> str:
    """Each array is an allocation of its own, so that LLVM still knows that none overlaps another."""
    if (routines := _MARKED.search(source)) is None:
        return source
    releases = [f"  %free = inttoptr i64 {routines[2]} to ptr"]

    def allocation(array: re.Match[str]) -> str:
        name, nbytes = array[1], int(array[2]) * _BYTES[array[3]]
        if nbytes <= LARGEST_ON_STACK:
            return array[0]
        releases.append(f"  call {llvm.ABI}void %free(ptr {name}.block)")
        return f"""  {name}.malloc = inttoptr i64 {routines[1]} to ptr
  {name}.block = call {llvm.ABI}noalias ptr {name}.malloc(i64 {nbytes + 63})
  {name}.ahead = getelementptr inbounds i8, ptr {name}.block, i64 63
  {name} = call ptr @llvm.ptrmask.p0.i64(ptr {name}.ahead, i64 -64)"""

    source = substituted(_ARRAY, allocation, source, source.count(" alloca ["))
    return substituted(r"  ret void\n}\s*\Z", lambda end: "\n".join([*releases, end[0]]), source)
