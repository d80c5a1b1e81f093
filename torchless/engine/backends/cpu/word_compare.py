"""Compares words of this process's memory with what they were, in native code that keeps the GIL."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import numpy as np

from torchless.engine.backends.cpu.cpu_device import host
from torchless.engine.codegen import llvm

_SOURCE = f"""
define {llvm.ABI}i64 @compare(ptr %addresses, ptr %words, i64 %count, i64 %fills) {llvm.ATTRIBUTES} {{
start:
  %is_filling = icmp ne i64 %fills, 0
  br label %test
test:
  %at = phi i64 [0, %start], [%after, %fill], [%after, %compare]
  %any = icmp ult i64 %at, %count
  br i1 %any, label %each, label %done
each:
  %address_place = getelementptr ptr, ptr %addresses, i64 %at
  %word_place = getelementptr i64, ptr %words, i64 %at
  %address = load ptr, ptr %address_place
  %word = load volatile i64, ptr %address
  %after = add i64 %at, 1
  br i1 %is_filling, label %fill, label %compare
fill:
  store i64 %word, ptr %word_place
  br label %test
compare:
  %expected = load i64, ptr %word_place
  %is_same = icmp eq i64 %word, %expected
  br i1 %is_same, label %test, label %done
done:
  ret i64 %at
}}
"""


@functools.cache
def _native() -> Any:
    kind = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
    return kind(host.load_source(_SOURCE))


class Words:
    """The present values of the words at some addresses, which must be readable."""

    def __init__(self, addresses: np.ndarray) -> None:
        self._addresses = np.ascontiguousarray(addresses, np.int64)
        self.values = np.empty_like(self._addresses)
        arguments = self._addresses.ctypes.data, self.values.ctypes.data, len(self.values)
        _native()(*arguments, 1)
        self.unchanged = functools.partial(_native(), *arguments, 0)
        """Returns how many of them, from the first on, are as they were. It reads none after one that is not."""
