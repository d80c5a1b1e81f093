"""Measuring one thread's ops, modules and named ranges."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules.module import Module, register_module_forward_hook, register_module_forward_pre_hook
from torch.profiler._events import Average, Event, Shapes
from torchless.core.forms import registry
from torchless.core.host import departures
from torchless.engine.backends import discovery
from torchless.engine.backends.cpu.cpu_device import host
from torchless.engine.runtime.totals import totals
from torchless.module_paths import ModulePaths

MAX_EVENTS = 500_000  # later ones count in the averages only, so that a long run's memory is bounded
_running: dict[int, "Recorder"] = {}  # by thread


@dataclasses.dataclass(slots=True)
class _Span:
    average: Average
    start: float
    counters: tuple[float, float, int, int]
    inner_time: float = 0.0
    inner_waiting: float = 0.0


class Recorder:
    def __init__(self, with_shapes: bool, with_modules: bool) -> None:
        self.averages: dict[tuple[str, str, Shapes], Average] = {}
        self.events: list[Event] = []
        self.engine: dict[str, float] = dict.fromkeys(_engine_totals(), 0)
        self._with_shapes, self._with_modules = with_shapes, with_modules
        self._paths = ModulePaths()
        self._open: list[_Span] = []
        self._waited = 0.0
        self._hooks = contextlib.ExitStack()

    def start(self) -> None:
        self._thread = threading.get_ident()
        self._outer, _running[self._thread] = _running.get(self._thread), self
        self._before, self._launches = _engine_totals(), totals.gpu_launches
        self._hooks.enter_context(registry.intercepting(self._time_op))
        if self._with_modules:
            self._hooks.enter_context(register_module_forward_pre_hook(self._enter_module))
            self._hooks.enter_context(register_module_forward_hook(self._leave_module, always_call=True))

    def stop(self) -> None:
        while self._open:
            self.leave(self._open[-1])
        self._hooks.close()
        del _running[self._thread]
        if self._outer:
            _running[self._thread] = self._outer
        for name, value in _engine_totals().items():
            self.engine[name] += value - self._before[name]

    def enter(self, name: str, kind: str, inputs: tuple[Any, ...] = ()) -> _Span:
        shapes = tuple(_shape(value) for value in inputs) if self._with_shapes else ()
        if (key := (name, kind, shapes)) not in self.averages:
            self.averages[key] = Average(*key)
        self._open.append(span := _Span(self.averages[key], _now(), self._counters()))
        return span

    def leave(self, span: _Span) -> None:
        if not any(span is other for other in self._open):  # it outlived the recording
            return
        while self._open[-1] is not span:
            self.leave(self._open[-1])
        self._wait_for_kernels()
        self._open.pop()
        elapsed, average = _now() - span.start, span.average
        waiting, building, read_backs, left_gpu = (now - then for now, then in zip(self._counters(), span.counters))
        average.count += 1
        average.cpu_time_total += elapsed
        average.self_cpu_time_total += elapsed - span.inner_time
        average.device_time_total += waiting
        average.self_device_time_total += waiting - span.inner_waiting
        average.compile_time_total += building * 1e6
        average.read_backs += int(read_backs)
        average.left_gpu += int(left_gpu)
        if self._open:
            self._open[-1].inner_time += elapsed
            self._open[-1].inner_waiting += waiting
        if len(self.events) < MAX_EVENTS:
            self.events.append(Event(average.key, average.kind, average.input_shapes, span.start, elapsed))

    def _counters(self) -> tuple[float, float, int, int]:
        return self._waited, totals.build_seconds, totals.read_backs, departures.total()

    def _wait_for_kernels(self) -> None:
        """Otherwise a kernel's time would go to whichever op next reads a result back."""
        host.synchronize()
        if totals.gpu_launches != self._launches:
            self._launches, began = totals.gpu_launches, _now()
            for gpu in discovery.in_use():
                gpu.synchronize()
            self._waited += _now() - began

    def _time_op(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        span = self.enter(getattr(function, "op_name", function.__name__), "op", args)
        try:
            return function(*args, **kwargs)
        finally:
            self.leave(span)

    def _enter_module(self, module: Module, args: tuple[Any, ...]) -> None:
        if threading.get_ident() == self._thread:
            self.enter(self._paths.of(module), "module", args)

    def _leave_module(self, module: Module, args: tuple[Any, ...], output: object) -> None:
        if threading.get_ident() == self._thread:
            path = self._paths.of(module)
            if span := next((span for span in reversed(self._open) if span.average.key == path), None):
                self.leave(span)


class record_function(contextlib.ContextDecorator):
    """Names a range of code in the profile."""

    def __init__(self, name: str, args: str | None = None) -> None:
        self.name, self.args = name, args
        self._entered: list[tuple[Recorder, _Span] | None] = []

    def _recreate_cm(self) -> "record_function":
        """As a decorator, it may be entered by several threads at once."""
        return record_function(self.name, self.args)

    def __enter__(self) -> "record_function":
        recorder = _running.get(threading.get_ident())
        self._entered.append((recorder, recorder.enter(self.name, "range")) if recorder else None)
        return self

    def __exit__(self, *exception: object) -> None:
        if entered := self._entered.pop():
            recorder, span = entered
            recorder.leave(span)


def _engine_totals() -> dict[str, float]:
    return vars(totals) | {"left_gpu": departures.total()}


def _now() -> float:
    return time.perf_counter() * 1e6


def _shape(value: object) -> tuple[int, ...]:
    return tuple(value._layout.shape) if isinstance(value, torch.Tensor) else ()
