"""GPUs whose driver our own native code calls. A launch is a record of bytes, which can wait in a queue."""

from __future__ import annotations

import ctypes
import functools
import struct
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tinygrad.device import Compiled

from torchless.engine import compiled
from torchless.engine.backends.common import launch_trial
from torchless.engine.backends.common.gpu_device import Dispatch, GpuDevice
from torchless.engine.backends.cpu.cpu_device import host
from torchless.engine.runtime.device import Launch
from torchless.engine.runtime.markers import Marker
from torchless.engine.runtime.records import PACKERS, Packer
from torchless.engine.runtime.totals import totals

BATCH = 128
"""A full queue is submitted, so that the GPU works while Python goes on."""

KEEPING_GIL, RELEASING_GIL = (
    kind(ctypes.c_int32, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int64)
    for kind in (ctypes.PYFUNCTYPE, ctypes.CFUNCTYPE)
)


def address(pointer: Any) -> int:
    """Of a C function, or what a C pointer holds."""
    return ctypes.cast(pointer, ctypes.c_void_p).value or 0


class QueueingDevice(GpuDevice):
    _SUBMIT: str  # LLVM for `i32 (state, records, count)`, which returns the driver's first error code
    _Native: Any  # its type. A driver whose queue is full blocks, so it releases the GIL if it can
    _state: bytes

    def __init__(self, runtime: Compiled) -> None:
        super().__init__(runtime)
        self._submit: Callable[..., Any] = self._Native(host.load_source(self._SUBMIT))
        self._waiting: list[bytes] = []
        self._arriving: dict[int, Marker] = {}  # for a handle, the end of an upload that kernels have yet to wait for
        self._failure = 0
        compiled.queues.append(self._submit_waiting)

    @abstractmethod
    def _header(self, dispatch: Dispatch, nbytes: int) -> bytes:
        """What comes before the parameters in a record. They take `nbytes`, as a C structure, padded to 8."""

    @abstractmethod
    def _check(self, status: int) -> None: ...

    @abstractmethod
    def _hold(self, aside: bool, marker: Any) -> None:
        """Make a queue wait for a marker."""

    def _await_uploads(self, handles: Iterable[Any]) -> None:
        with self._lock:
            for handle in self._arriving.keys() & handles:
                self._hold(False, self._arriving[handle])
                del self._arriving[handle]

    def _after_fork(self) -> None:
        super()._after_fork()
        self._waiting.clear()
        self._submit = lambda *launches: self._require_own_process()

    def _record_parts(self, dispatch: Dispatch) -> tuple[bytes, Callable[..., bytes], bytes]:
        """What comes before a launch's own parameters, the function that packs them, and what follows."""
        letters, given = dispatch.letters, len(dispatch.letters) - len(dispatch.sizes)
        varying = struct.Struct(letters[:given])
        tail = struct.pack(letters + "0q", *[0] * given, *dispatch.sizes)[varying.size :]
        return self._header(dispatch, struct.calcsize(letters)), varying.pack, tail

    def _records(self, dispatch: Dispatch, launches: Sequence[Sequence[Any]]) -> list[bytes]:
        head, pack, tail = self._record_parts(dispatch)
        return [head + pack(*dispatch.arrange(arguments)) + tail for arguments in launches]

    @functools.cached_property
    def _launches_natively(self) -> bool:
        return self._try_launching()

    def _try_launching(self) -> bool:
        def run(dispatch: Dispatch, launches: Sequence[Sequence[Any]]) -> None:
            self._check(self._submit(self._state, b"".join(self._records(dispatch, launches)), len(launches)))

        return launch_trial.passes(self, "torchless's launcher", "tinygrad's slower one is used", run)

    def _launcher(self, dispatch: Dispatch) -> Launch:
        if not self._launches_natively:
            return super()._launcher(dispatch)
        arrange, waiting, arriving, thread = dispatch.arrange, self._waiting, self._arriving, compiled.thread
        head, pack, tail = self._record_parts(dispatch)

        def launch(*arguments: Any) -> None:
            if arriving:
                self._await_uploads(arguments)
            record = head + pack(*arrange(arguments)) + tail
            totals.gpu_launches += 1
            if waiting or thread.mode.replays:
                waiting.append(record)
                if len(waiting) >= BATCH or not thread.mode.replays:
                    self.flush()
            elif status := self._submit(self._state, record, 1):
                self._check(status)

        PACKERS[launch] = Packer(lambda *arguments: head + pack(*arrange(arguments)) + tail, self._run_records)
        return launch

    def _run_records(self, records: Sequence[bytes], needs: int, flag: int) -> int:
        with self._lock:
            self.flush()
            totals.gpu_launches += len(records)
            self._waiting += records
            self.flush()
        return len(records)

    def flush(self) -> None:
        super().flush()
        self._submit_waiting()
        self._check(self._failure)
        if self._arriving:
            self._await_uploads(list(self._arriving))

    def _submit_waiting(self) -> None:
        if not self._waiting:
            return
        with self._lock:
            if records := self._waiting[:]:
                submit = self._prepare(records)
                # No Python runs inside `submit`, so after a Ctrl-C each launch is either waiting or submitted.
                try:
                    # The ops have returned, so their results exist: after a failure nothing may be read again.
                    self._failure = self._failure or submit()
                finally:
                    del self._waiting[: len(records)]
        self._check(self._failure)

    def _prepare(self, records: Sequence[bytes]) -> Callable[[], int]:
        return functools.partial(self._submit, self._state, b"".join(records), len(records))
