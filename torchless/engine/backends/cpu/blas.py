"""Finds the BLAS that numpy links, so that kernels can call it on their own threads."""

from __future__ import annotations

import ctypes
import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

# (prefix, suffix, bits in an integer): numpy's wheels, other 64-bit builds, Apple's Accelerate, the standard.
_SPELLINGS = (("scipy_", "64_", 64), ("", "64_", 64), ("", "$NEWLAPACK$ILP64", 64), ("scipy_", "", 32), ("", "", 32))


@dataclass
class Blas:
    routines: list[int]  # the addresses of sgemm and dgemm
    integer_bits: int
    get_threads: Callable[[], int] | None
    set_threads: Callable[[int], None] | None
    _users: int = 0
    _own_threads: int = 1

    def __enter__(self) -> None:
        """Run single-threaded meanwhile: its threads would spin against ours. The user's numpy gets them back."""
        self._users += 1
        if self._users == 1 and self.get_threads and self.set_threads and (threads := self.get_threads()) > 1:
            self._own_threads = threads
            self.set_threads(1)

    def __exit__(self, *exception: object) -> None:
        self._users -= 1
        if self._users == 0 and self._own_threads > 1 and self.set_threads:
            threads, self._own_threads = self._own_threads, 1
            self.set_threads(threads)


@functools.cache
def find() -> Blas | None:
    extension = importlib.import_module("numpy._core._multiarray_umath").__file__
    bundled = Path(np.__file__).parent.with_name("numpy.libs").glob("*openblas*")
    for path in (extension, *bundled):
        library = ctypes.PyDLL(str(path))  # keeps the GIL, since only the thread controls are called from Python
        for prefix, suffix, bits in _SPELLINGS:
            routines = [getattr(library, f"{prefix}cblas_{kind}gemm{suffix}", None) for kind in "sd"]
            if all(routines):
                controls = (
                    getattr(library, f"{prefix}openblas_{verb}_num_threads{suffix}", None) for verb in ("get", "set")
                )
                return Blas([ctypes.cast(routine, ctypes.c_void_p).value or 0 for routine in routines], bits, *controls)  # type: ignore[arg-type]
    return None
