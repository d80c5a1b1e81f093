"""Tells someone at a terminal why a first run is slow."""

import contextlib
import sys
import time
from collections.abc import Iterator

from torchless.engine.runtime.totals import totals

_seconds = 0.0
next_report = 2.0  # after this many seconds of compiling. It doubles, so a long first run prints few lines


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    global _seconds, next_report
    began = time.perf_counter()
    yield
    totals.compiled += 1
    _seconds += time.perf_counter() - began
    if _seconds >= next_report:
        next_report = 2 * _seconds
        # Whole lines, because a line that is redrawn would fight with the program's own progress bars.
        with contextlib.suppress(AttributeError, OSError, ValueError):
            if sys.stderr.isatty():
                done = f"{totals.compiled} so far, in {_seconds:.0f} s"
                print(f"\r\x1b[Ktorchless: compiling kernels, which later runs will reuse ({done})", file=sys.stderr)
