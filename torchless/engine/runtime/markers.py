"""Points in a device's work, behind streams and events.

A device has a queue for kernels, and may have a second one, `aside`, for the uploads that side streams make.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Any


class _SideStreams(threading.local):
    def __init__(self) -> None:
        self.current: dict[Any, Any] = {}  # for each device whose current stream is not its default one, that stream


side_streams = _SideStreams()


class Marker:
    """For a driver without events: it waits for all of the device's work, and reads the host's clock."""

    def __init__(self, synchronize: Callable[[], None], timed: bool) -> None:
        self._synchronize: Callable[[], None] | None = synchronize
        if timed:
            self.wait()
        self._clock = time.perf_counter()

    def wait(self) -> None:
        if synchronize := self._synchronize:
            synchronize()
            self._synchronize = None

    def is_reached(self) -> bool:
        self.wait()
        return True

    def seconds_until(self, later: Any) -> float:
        """Both are timed, and reached."""
        return float(later._clock - self._clock)
