"""How kernels report an index out of range: at once on the CPU, and on a GPU when the CPU next waits for it."""

from __future__ import annotations

import dataclasses
import threading

import numpy as np

from torchless.core.lazy import fusion, observing
from torchless.core.lazy.observing import observers
from torchless.core.primitives import transfer
from torchless.core.tensor import Tensor, devices, dtypes, wrap
from torchless.core.tensor.layout import packed
from torchless.core.tensor.storage import Storage

_MESSAGE = "index {} is out of bounds for dimension with size {}"


class DeviceIndexError(IndexError, RuntimeError):
    """PyTorch reports this as a RuntimeError on a GPU, and for most ops as an IndexError on the CPU."""


class Record:
    """Three int64 that kernels fill in: whether they met a bad index, the index, and the size that it missed."""

    def __init__(self, device: devices.device) -> None:
        self._on_cpu = device is devices.CPU
        self._unread = False
        with observing.paused():
            self.storage = Storage(devices.backend(device), 24)
            self._tensor = wrap(self.storage, packed((3,), dtypes.int64, device))
            if self.storage.backend is not None:
                self._block = fusion.expose(self.storage)
                self.storage.backend.memory.disown(self._block)  # it is none of the program's memory
                self._values = (self._block.array[:24] if self._on_cpu else np.empty(24, np.uint8)).view(np.int64)
                self.flag = self._values.data  # quicker to read
                self._clear()

    def _clear(self) -> None:
        self.storage.backend.upload(self._block, np.zeros(24, np.uint8))  # type: ignore[union-attr]

    def as_output(self) -> Tensor:
        """For the launch that comes next."""
        if observers:
            fusion.writable(self.storage)
        return self._tensor

    def after_launch(self, error: type[Exception], message: str = _MESSAGE) -> None:
        """On the CPU, `message` gets the index and the size."""
        if observers and (observer := observing.current()):
            observer.check(_CheckAgain(None if self._on_cpu else self, error, message), self._on_cpu)
        if not self._on_cpu:
            self._unread = True
        elif self.flag[0]:
            observing.refuse("meets an index that is out of range")
            raise error(self._take_message(message))

    def discard(self) -> bool:
        """On the CPU: whether a kernel has met a bad index, which is then forgotten."""
        return bool(self.flag[0] and self._take_message())

    def check_device(self) -> None:
        if self._unread and self.storage.backend is not None:
            self._unread = False
            self.storage.backend.download(self._values.view(np.uint8), self._block)
            if self._values[0]:
                raise DeviceIndexError(
                    f"CUDA error: device-side assert triggered: {self._take_message()}. An earlier indexing op met it, "
                    "so its result is not valid; run on the CPU to see which."
                )

    def _take_message(self, message: str = _MESSAGE) -> str:
        _, index, size = self._values.tolist()
        self._clear()
        return message.format(index, size)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.record = Record(devices.CPU)


per_thread = _Thread()
_of_device: dict[devices.device, Record] = {}


def record_for(device: devices.device) -> Record:
    if device is devices.CPU:
        return per_thread.record
    return _of_device.get(device) or _of_device.setdefault(device, Record(device))


@dataclasses.dataclass(frozen=True)
class _CheckAgain:
    record: Record | None  # None on the CPU, where another thread may be the one that replays
    error: type[Exception]
    message: str

    def __call__(self) -> None:
        (self.record or per_thread.record).after_launch(self.error, self.message)


def device_reporting_to(storage: Storage) -> devices.device | None:
    """The device whose kernels, in this thread, report bad indices in this storage."""
    records = [(devices.CPU, per_thread.record), *_of_device.items()]
    return next((device for device, record in records if record.storage is storage), None)


def _check(device: devices.device) -> None:
    if (record := _of_device.get(device)) is not None:
        record.check_device()


transfer.after_read_back.append(_check)
