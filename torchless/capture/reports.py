"""Says what was replayed, and what was not and why: in the logs that `TORCH_LOGS` turns on, and to the profiler."""

import collections
import logging
import os
from typing import NamedTuple

_MOST_KEPT = 1000
_LOGS = {kind: logging.getLogger(f"torch._dynamo.{kind}") for kind in ("graph_breaks", "recompiles")}


class Reason(NamedTuple):
    text: str  # follows the word "it"
    file: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        return f"it {self.text}" + (f" ({self.file}:{self.line})" if self.file else "")


class Declined(Exception):
    """The call cannot be replayed."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason)
        self.reason = reason


declined: collections.Counter[tuple[str, Reason]] = collections.Counter()
"""How often each function, or class of modules, was declined for each reason."""
replays: collections.Counter[str] = collections.Counter()
recordings: collections.Counter[str] = collections.Counter()


def set_log(kind: str, is_on: bool) -> None:
    log = _LOGS[kind]
    if is_on and not log.handlers:
        log.addHandler(handler := logging.StreamHandler())
        handler.setFormatter(logging.Formatter(f"[{kind}] %(message)s"))
    log.setLevel(logging.DEBUG if is_on else logging.WARNING)
    log.propagate = False


def note_declined(name: str, reason: Reason) -> None:
    if (name, reason) not in declined:
        _LOGS["graph_breaks"].debug("%s is not replayed: %s", name, reason)
    if (name, reason) in declined or len(declined) < _MOST_KEPT:
        declined[name, reason] += 1


def logs_recordings() -> bool:
    return _LOGS["recompiles"].isEnabledFor(logging.DEBUG)


def note_recorded_again(name: str, where: str, change: str) -> None:
    _LOGS["recompiles"].debug("%s (%s) is recorded again: %s", name, where, change)


_asked = {item.strip().lstrip("+") for item in os.environ.get("TORCH_LOGS", "").lower().split(",")}
for _kind in _LOGS:
    set_log(_kind, not _asked.isdisjoint((_kind, f"{_kind}_verbose", "dynamo", "all")))
