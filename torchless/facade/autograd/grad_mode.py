"""Switches for recording. Each is a context manager and a decorator, and affects only its own thread."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

from torch.utils._contextlib import _DecoratorContextManager, _NoParamDecoratorContextManager
from torchless.core.tensor import thread_state


def is_grad_enabled() -> bool:
    return thread_state.mode.enabled


def is_inference_mode_enabled() -> bool:
    return thread_state.mode.inference


class _Switch(_NoParamDecoratorContextManager):
    _outer: tuple[tuple[bool, bool], ...] = ()  # the settings to go back to, innermost last

    def _apply(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> None:
        self._outer += ((thread_state.mode.enabled, thread_state.mode.inference),)
        self._apply()

    def __exit__(self, *exception: object) -> None:
        (thread_state.mode.enabled, thread_state.mode.inference), self._outer = self._outer[-1], self._outer[:-1]

    def clone(self) -> Self:
        twin = object.__new__(type(self))  # no guard could cover the tables that `copy` reads
        vars(twin).update(vars(self))
        return twin


class no_grad(_Switch):
    """A context or a decorator in which autograd records nothing."""

    def _apply(self) -> None:
        thread_state.mode.enabled = False


class enable_grad(_Switch):
    def _apply(self) -> None:
        thread_state.mode.enabled = not thread_state.mode.inference


class set_grad_enabled(_Switch):
    """Takes effect when it is made, so that it also works as a plain function."""

    def __init__(self, mode: bool) -> None:
        self.mode, self.prev = mode, thread_state.mode.enabled
        self._apply()

    def _apply(self) -> None:
        thread_state.mode.enabled = bool(self.mode) and not thread_state.mode.inference

    def __enter__(self) -> None:
        self._apply()

    def __exit__(self, *exception: object) -> None:
        thread_state.mode.enabled = self.prev

    def clone(self) -> Self:
        return type(self)(self.mode)

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        self.__exit__()
        return super().__call__(function)


class inference_mode(_Switch):
    """Like `no_grad`, but the tensors made inside may never be saved for backward, or written outside."""

    def __init__(self, mode: bool = True) -> None:
        self.mode = bool(mode)

    def _apply(self) -> None:
        thread_state.mode.enabled, thread_state.mode.inference = not self.mode, self.mode


class set_multithreading_enabled(_DecoratorContextManager):
    """Backward always runs on the thread that calls it, which either mode allows."""

    def __init__(self, mode: bool) -> None:
        self.mode = mode

    def __enter__(self) -> None: ...

    def __exit__(self, *exception: object) -> None: ...

    def clone(self) -> Self:
        return self
