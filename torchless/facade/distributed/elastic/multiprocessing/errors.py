"""How a launcher learns why a rank failed, and how it says so."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import signal
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any


def record(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a rank's main function, so that the launcher's report has its traceback."""

    @functools.wraps(fn)
    def recording(*args: Any, **kwargs: Any) -> Any:
        try:
            return fn(*args, **kwargs)
        except Exception as error:
            if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
                details = {"py_callstack": traceback.format_exc(), "timestamp": str(int(time.time()))}
                report = {"message": {"message": f"{type(error).__name__}: {error}", "extraInfo": details}}
                Path(path).write_text(json.dumps(report))
            raise

    return recording


@dataclass
class ProcessFailure:
    local_rank: int
    pid: int
    exitcode: int
    error_file: str

    def __post_init__(self) -> None:
        self.timestamp, self.traceback = time.time(), ""
        self.message: Any = (
            f"was ended by {self.signal_name()}" if self.exitcode < 0 else f"exited with {self.exitcode}"
        )
        self.summary = self.message
        with contextlib.suppress(OSError, ValueError, KeyError):  # the rank has recorded nothing
            self.message = json.loads(Path(self.error_file).read_text())["message"]
            self.timestamp, self.traceback = (
                os.path.getmtime(self.error_file),
                self.message["extraInfo"]["py_callstack"],
            )

    def signal_name(self) -> str:
        return next((known.name for known in signal.Signals if known == -self.exitcode), "<N/A>")


class ChildFailedError(Exception):
    """Ranks of a launched job failed. `failures` has them by their rank in the world."""

    def __init__(self, name: str, failures: dict[int, ProcessFailure] | None = None) -> None:
        self.name, self.failures = name, failures or {}
        lines = [
            f"rank {rank} (local rank {failure.local_rank}, pid {failure.pid}) {failure.summary}\n{failure.traceback}"
            for rank, failure in sorted(self.failures.items(), key=lambda item: item[1].timestamp)
        ]
        super().__init__("\n".join([f"{name} failed:", *map(str.rstrip, lines)]) if lines else name)

    def get_first_failure(self) -> tuple[int, ProcessFailure]:
        return min(self.failures.items(), key=lambda item: item[1].timestamp)
