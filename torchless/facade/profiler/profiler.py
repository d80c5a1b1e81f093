"""`profile`, and the schedule that says in which steps it records."""

import enum
import gzip
import json
import os
import platform
import time
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from torch.profiler._events import Average, Averages, Event
from torch.profiler._recorder import Recorder
from torchless.core.dispatch.native_enum import NativeEnum
from torchless.engine.backends import discovery


class ProfilerActivity(NativeEnum):
    CPU, XPU, CUDA, HPU, MTIA, PrivateUse1 = range(6)


ProfilerAction = enum.Enum("ProfilerAction", ["NONE", "WARMUP", "RECORD", "RECORD_AND_SAVE"], start=0)
_RECORDING = (ProfilerAction.RECORD, ProfilerAction.RECORD_AND_SAVE)


def supported_activities() -> set[ProfilerActivity]:
    return {ProfilerActivity.CPU, ProfilerActivity.CUDA} if discovery.gpus() else {ProfilerActivity.CPU}


def kineto_available() -> bool:
    """Kineto is the tracing library under PyTorch's profiler."""
    return False


def schedule(
    *, wait: int, warmup: int, active: int, repeat: int = 0, skip_first: int = 0, skip_first_wait: int = 0
) -> Callable[[int], ProfilerAction]:
    """After `skip_first` steps, cycles of `wait`, `warmup` and `active` steps: `repeat` of them, or endlessly for 0."""
    if min(wait, warmup, active - 1, repeat, skip_first) < 0:
        raise AssertionError("a profiler's schedule needs an active step, and no negative counts")
    cycle = [ProfilerAction.NONE] * wait + [ProfilerAction.WARMUP] * warmup
    cycle += [ProfilerAction.RECORD] * (active - 1) + [ProfilerAction.RECORD_AND_SAVE]

    def action_at(step: int) -> ProfilerAction:
        done, position = divmod(step - skip_first + (wait if skip_first_wait else 0), len(cycle))
        return ProfilerAction.NONE if step < skip_first or 0 < repeat <= done else cycle[position]

    return action_at


def tensorboard_trace_handler(
    dir_name: str, worker_name: str | None = None, use_gzip: bool = False
) -> Callable[["profile"], None]:
    def write_trace(profiler: profile) -> None:
        os.makedirs(dir_name, exist_ok=True)
        worker = worker_name or f"{platform.node()}_{os.getpid()}"
        profiler.export_chrome_trace(f"{dir_name}/{worker}.{time.time_ns()}.pt.trace.json" + ".gz" * use_gzip)

    return write_trace


class profile:
    """Records the ops of the thread that starts it, on every device whatever `activities` lists.

    `with_modules` adds an event for each module call. Deferred elementwise work counts for the op that needs it.
    """

    def __init__(
        self,
        *,
        activities: Iterable[ProfilerActivity] | None = None,
        schedule: Callable[[int], ProfilerAction] | None = None,
        on_trace_ready: Callable[["profile"], Any] | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        with_modules: bool = False,
        acc_events: bool = False,
    ) -> None:
        if profile_memory or with_stack or with_flops:
            warnings.warn("torchless's profiler records no memory use, stacks or FLOPs", stacklevel=2)
        self.activities = set(activities or supported_activities())
        self.schedule = schedule or (lambda step: ProfilerAction.RECORD)
        self.on_trace_ready, self.acc_events = on_trace_ready, acc_events
        self.record_shapes, self.with_modules = record_shapes, with_modules
        self.step_num = 0
        self.current_action = self.schedule(0)
        self._recorder = Recorder(record_shapes, with_modules)
        self._is_recording = False

    def __enter__(self) -> "profile":
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def start(self) -> None:
        if self.current_action in _RECORDING and not self._is_recording:
            if not self.acc_events:
                self._recorder = Recorder(self.record_shapes, self.with_modules)
            self._recorder.start()
            self._is_recording = True

    def stop(self) -> None:
        if self._is_recording:
            self._is_recording = False
            self._recorder.stop()
            if self.on_trace_ready:
                self.on_trace_ready(self)

    def step(self) -> None:
        self.step_num += 1
        finished, self.current_action = self.current_action, self.schedule(self.step_num)
        if finished is ProfilerAction.RECORD_AND_SAVE or self.current_action not in _RECORDING:
            self.stop()
        self.start()

    def events(self) -> list[Event]:
        return sorted(self._recorder.events, key=lambda event: event.start)

    def key_averages(self, group_by_input_shape: bool = False) -> Averages:
        merged: dict[tuple[Any, ...], Average] = {}
        for (name, kind, shapes), average in self._recorder.averages.items():
            key = name, kind, shapes if group_by_input_shape else ()
            if average.count:
                merged.setdefault(key, Average(*key)).add(average)
        return Averages(merged.values())

    def engine_totals(self) -> dict[str, float]:
        """Compilations, cache hits, launches and read-backs while this recorded. PyTorch has no such method."""
        return self._recorder.engine

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        fixed = {"ph": "X", "pid": os.getpid(), "tid": 0}
        events = [
            fixed
            | {"name": name, "cat": kind, "ts": round(start, 1), "dur": round(duration, 1)}
            | ({"args": {"Input Dims": shapes}} if shapes else {})
            for name, kind, shapes, start, duration in self.events()
        ]
        with gzip.open(path, "wt") if str(path).endswith(".gz") else open(path, "w") as file:
            json.dump({"traceEvents": events, "displayTimeUnit": "ms"}, file)
