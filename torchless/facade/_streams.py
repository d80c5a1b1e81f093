"""Streams and events. Each device has one queue, so all its streams are in order and waiting on one costs nothing."""

from __future__ import annotations

import itertools
import threading
import time
from typing import Any

from torch import _gpus
from torchless.core.tensor import devices


class _Current(threading.local):
    def __init__(self) -> None:
        self.streams: dict[devices.device, Stream] = {}


_current = _Current()
_stream_ids = itertools.count(1)


def _resolve(device: Any) -> devices.device:
    if device is None:
        device = "cuda" if _gpus.is_available() else "cpu"
    return devices.resolve(device)


def _wait_for(device: devices.device) -> None:
    if device is not devices.CPU:
        _gpus.synchronize(device)


class Stream:
    __module__ = "torch"

    def __init__(self, device: Any = None, priority: int = 0, *, stream_id: int | None = None) -> None:
        self.device, self.priority = _resolve(device), priority
        self.device_index = self.device.index
        self.stream_id = next(_stream_ids) if stream_id is None else stream_id
        self._entered: list[StreamContext] = []

    def synchronize(self) -> None:
        _wait_for(self.device)

    def query(self) -> bool:
        """Waits, since tinygrad cannot poll a queue."""
        self.synchronize()
        return True

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def wait_stream(self, stream: Stream) -> None:
        if stream.device is not self.device:
            stream.synchronize()

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event(self.device)
        event.record(self)
        return event

    def is_capturing(self) -> bool:
        return False

    def __enter__(self) -> Stream:
        self._entered.append(context := StreamContext(self))
        context.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._entered.pop().__exit__()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and (self.device, self.stream_id) == (other.device, other.stream_id)

    def __hash__(self) -> int:
        return hash((self.device, self.stream_id))

    def __repr__(self) -> str:
        return f"<{type(self).__module__}.Stream device={self.device} stream_id={self.stream_id}>"


class Event:
    __module__ = "torch"

    def __init__(
        self, device: Any = None, *, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        self.device, self._is_timed = _resolve(device), enable_timing
        self._recorded_at: float | None = None

    def record(self, stream: Stream | None = None) -> None:
        """A timed event waits for the device and reads the host's clock."""
        self.device = stream.device if stream else _resolve(self.device.type)
        if self._is_timed:
            _wait_for(self.device)
        self._recorded_at = time.perf_counter()

    def wait(self, stream: Stream | None = None) -> None:
        if (stream.device if stream else _resolve(self.device.type)) is not self.device:
            self.synchronize()

    def synchronize(self) -> None:
        if self._recorded_at is not None and not self._is_timed:
            _wait_for(self.device)

    def query(self) -> bool:
        self.synchronize()
        return True

    def elapsed_time(self, end_event: Event) -> float:
        """In milliseconds."""
        if not (self._is_timed and end_event._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._recorded_at is None or end_event._recorded_at is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return (end_event._recorded_at - self._recorded_at) * 1000


class GpuStream(Stream):
    __module__, __qualname__ = "torch.cuda", "Stream"

    def __init__(self, device: Any = None, priority: int = 0, *, stream_id: int | None = None) -> None:
        super().__init__(_gpus.resolve(device), priority, stream_id=stream_id)


class GpuEvent(Event):
    __module__, __qualname__ = "torch.cuda", "Event"

    def __init__(self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> None:
        super().__init__(_gpus.resolve(), enable_timing=enable_timing)


def default_stream(device: Any = None) -> Stream:
    return GpuStream(device, stream_id=0)


def current_stream(device: Any = None) -> Stream:
    return _current.streams.get(_gpus.resolve(device)) or default_stream(device)


def set_stream(stream: Stream | None) -> None:
    if stream is not None:
        _gpus.set_device(stream.device)
        _current.streams[stream.device] = stream


class StreamContext:
    """Makes a stream, and its device, current inside a `with` block. None changes nothing."""

    def __init__(self, stream: Stream | None) -> None:
        self.stream = stream

    def __enter__(self) -> None:
        self._outer = devices.selection.current_gpu, dict(_current.streams)
        if self.stream is not None and self.stream.device is not devices.CPU:
            set_stream(self.stream)

    def __exit__(self, *exception: object) -> None:
        devices.selection.current_gpu, _current.streams = self._outer
