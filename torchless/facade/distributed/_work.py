"""Operations that run in the background: their handles, and the thread that runs a group's collectives in order."""

from __future__ import annotations

import concurrent.futures
import queue
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from torch.distributed._errors import DistBackendError
from torch.distributed._transport.interface import Solo, Transport
from torch.futures import Future
from torchless.core.tensor import thread_state
from torchless.errors import UnsupportedError

_CHECK_SECONDS = 0.1


class Disagreement(DistBackendError):
    """Every rank has seen it, and none has begun a transfer, so the group is still in step."""


class Work:
    """The handle of an operation that may still be running."""

    def __init__(self, worker: Worker, task: Callable[[], Any], results: Sequence[Any]) -> None:
        self._worker, self._results = worker, list(results)
        self._task: Callable[[], Any] | None = task
        self._future: Future[Any] = Future()
        self._returned: Any = None

    def _run(self) -> None:
        task, self._task = self._task, None
        try:
            self._worker.raise_failure()
            assert task is not None
            with thread_state.changed(enabled=False, inference=True):  # the one mode that may write to any tensor
                self._returned = task()
        except Exception as error:
            if not isinstance(error, Disagreement):
                self._worker.failure = self._worker.failure or error
            self._future.set_exception(error)
        else:
            del task  # its buffers go before anyone wakes
            self._future.set_result(self._results)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if threading.current_thread() is self._worker._thread and not self.is_completed():
            raise UnsupportedError("A future's callback cannot wait for a collective. Chain it with `then` instead")
        seconds = timeout.total_seconds() if timeout else None
        deadline = time.monotonic() + (seconds or float("inf"))
        while not self.is_completed():
            if (left := deadline - time.monotonic()) <= 0:
                raise DistBackendError(f"Timed out after {seconds:g} seconds, waiting for an operation to finish")
            if not concurrent.futures.wait([self._future._outcome], min(left, _CHECK_SECONDS)).done:
                self._worker.check()
        self._future.wait()
        return True

    synchronize = block_current_stream = wait

    def is_completed(self) -> bool:
        return self._future.done()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return self._future._outcome.exception() if self.is_completed() else None

    def result(self) -> list[Any]:
        return self._future.value()

    def get_future(self) -> Future[Any]:
        return self._future

    def source_rank(self) -> int:
        return self._returned

    _source_rank = source_rank


class Worker:
    """A group's background. After a failure the ranks are out of step, so every later operation fails too."""

    def __init__(self, transport: Transport, timeout: float) -> None:
        self.transport, self.timeout = transport, timeout
        self.failure: BaseException | None = None
        self._transfer_began: float | None = None
        self._queue: queue.SimpleQueue[Work | None] = queue.SimpleQueue()
        self._unfinished: set[Work] = set()
        self._thread: threading.Thread | None = None

    def _serve(self) -> None:
        while work := self._queue.get():
            self._run(work)
            del work  # an idle thread must keep no tensor

    def _run(self, work: Work) -> None:
        work._run()
        self._unfinished.discard(work)

    def collective(
        self,
        intent: str,
        transfer: Callable[[list[Any]], Any],
        results: Sequence[Any] = (),
        note: Any = None,
        timeout: float | None = None,
    ) -> Work:
        """Once all ranks have come with the same `intent`, call `transfer` with their notes."""

        def task() -> Any:
            arrivals = self.transport.meet([intent, note], self.timeout if timeout is None else timeout)
            for rank, (other, _) in enumerate(arrivals):
                if other != arrivals[0][0]:
                    raise Disagreement(
                        f"The group's rank 0 called {arrivals[0][0]}, but its rank {rank} called {other}"
                    )
            self._transfer_began = time.monotonic()
            try:
                return transfer([arrival[1] for arrival in arrivals])
            finally:
                self._transfer_began = None

        self.raise_failure()
        work = Work(self, task, results)
        if isinstance(self.transport, Solo):
            work._run()
            return work
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="collectives", daemon=True)
            self._thread.start()
        self._unfinished.add(work)
        self._queue.put(work)
        return work

    def message(self, task: Callable[[], int], results: Sequence[Any]) -> Work:
        """Messages finish in any order, so each is awaited by a thread of its own."""
        self._unfinished.add(work := Work(self, task, results))
        threading.Thread(target=self._run, args=(work,), name="message", daemon=True).start()
        return work

    def raise_failure(self) -> None:
        if self.failure is not None:
            raise DistBackendError(f"This process group can no longer be used: {self.failure}") from self.failure

    def check(self) -> None:
        """Raise if the running transfer will never end."""
        if (began := self._transfer_began) is not None:
            try:
                self.transport.check()
                if time.monotonic() - began > self.timeout:
                    raise DistBackendError(f"Timed out after {self.timeout:g} seconds, in the middle of a collective")
            except DistBackendError as error:
                self.failure = error
                raise

    def finish(self) -> None:
        for work in list(self._unfinished):
            if self.failure is None:
                work.wait()

    def close(self) -> None:
        self.finish()
        self._queue.put(None)
        if self.failure is None:
            self.transport.close()
            self.failure = ValueError("it was destroyed")
