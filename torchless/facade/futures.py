"""Values that another thread has yet to give."""

from __future__ import annotations

import concurrent.futures
from collections.abc import Callable
from typing import Any, Generic, TypeVar

__all__ = ["Future", "collect_all", "wait_all"]

T = TypeVar("T")


class Future(Generic[T]):
    def __init__(self, *, devices: Any = None) -> None:
        """`devices` names streams to synchronise. Each GPU here has one queue, so there is nothing to order."""
        self._outcome: concurrent.futures.Future[T] = concurrent.futures.Future()

    def done(self) -> bool:
        return self._outcome.done()

    def wait(self) -> T:
        return self._outcome.result()

    def value(self) -> T:
        if not self.done():
            raise RuntimeError("This future has no value yet. Use wait().")
        return self.wait()

    def set_result(self, result: T) -> None:
        self._pending().set_result(result)

    def set_exception(self, result: BaseException) -> None:
        self._pending().set_exception(result)

    def _pending(self) -> concurrent.futures.Future[T]:
        if self.done():
            raise RuntimeError("A future can be completed only once")
        return self._outcome

    def add_done_callback(self, callback: Callable[[Future[T]], Any]) -> None:
        self._outcome.add_done_callback(lambda _: callback(self))

    def then(self, callback: Callable[[Future[T]], Any]) -> Future[Any]:
        following: Future[Any] = Future()

        def run(finished: Future[T]) -> None:
            try:
                following.set_result(callback(finished))
            except Exception as error:
                failure = RuntimeError(f"A future's callback raised {error!r}")
                failure.__cause__ = error
                following.set_exception(failure)

        self.add_done_callback(run)
        return following


def collect_all(futures: list[Future[Any]]) -> Future[list[Future[Any]]]:
    collected: Future[list[Future[Any]]] = Future()

    def advance(_: object = None) -> None:
        if (running := next((future for future in futures if not future.done()), None)) is not None:
            running.add_done_callback(advance)
        elif error := next(filter(None, (future._outcome.exception() for future in futures)), None):
            collected.set_exception(error)
        else:
            collected.set_result(futures)

    advance()
    return collected


def wait_all(futures: list[Future[Any]]) -> list[Any]:
    return [future.wait() for future in collect_all(futures).wait()]
