"""Which streams of which ranks are logged, and a launch that a signal ended."""

from __future__ import annotations

import enum
import re
import signal
from dataclasses import dataclass


class SignalException(Exception):
    """Raised by a launcher that got a signal, once it has stopped its ranks."""

    def __init__(self, msg: str, sigval: signal.Signals) -> None:
        super().__init__(msg)
        self.sigval = sigval


class Std(enum.IntFlag):
    NONE, OUT, ERR, ALL = range(4)

    @classmethod
    def from_str(cls, vm: str) -> Std | dict[int, Std]:
        """`3` is for all ranks, and `0:1,1:2` for those listed."""
        if not re.fullmatch(r"[0-3]|\d+:[0-3](,\d+:[0-3])*", text := str(vm).replace(" ", "")):
            raise ValueError(f"{vm!r} names no streams. Use 0 (none), 1 (out), 2 (err), 3 (both), or as in 0:1,1:2")
        if ":" not in text:
            return cls(int(text))
        return {int(rank): cls(int(streams)) for rank, streams in (pair.split(":") for pair in text.split(","))}


@dataclass
class DefaultLogsSpecs:
    log_dir: str | None = None
    redirects: Std | dict[int, Std] = Std.NONE
    tee: Std | dict[int, Std] = Std.NONE
    local_ranks_filter: set[int] | None = None
