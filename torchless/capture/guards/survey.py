"""Follows a call's Python, to learn which lines ran and which attributes they asked for by a computed name."""

import builtins
import contextlib
import sys
from builtins import id
from collections.abc import Callable, Iterator
from threading import get_ident
from types import CodeType, FrameType, ModuleType
from typing import Any

from torchless.capture.guards.line_reads import WHOLE_OBJECT, Line, reads_of
from torchless.capture.guards.object_kinds import is_constant, is_facade, is_library, is_trusted_module
from torchless.capture.reports import Reason
from torchless.engine.environment import fork_safe_lock

Tracer = Callable[[FrameType, str, Any], Any]

SUMMARISED: dict[CodeType, tuple[str, ...]] = {}
"""Functions that need not be followed, with all the attributes that they read. The facade adds its own."""

_OBSTACLES = {
    "torchless.core.autograd.backward": "runs a backward pass",
    "torchless.core.autograd.handles": "registers a hook",
}
_STEADY_ENGINE = ("torchless.engine.backends.discovery", "torchless.engine.compiled")
_IMPORTING_AGAIN = ("_handle_fromlist", "ModuleSpec.parent")
_UNSEEN: Any = object()


class Survey:
    def __init__(self) -> None:
        self.lines: dict[int, tuple[CodeType, set[int | None]]] = {}  # by the code's identity
        self.computed_names: set[str] = set()
        self.opened: set[type] = set()  # their instances may have been used as a whole
        self.identified: set[type] = set()  # `id` or `hash` was taken of their instances. `object` stands for any

    def covers(self, other: "Survey") -> bool:
        return (
            other.computed_names <= self.computed_names
            and other.opened <= self.opened
            and other.identified <= self.identified
            and all(key in self.lines and ran <= self.lines[key][1] for key, (_, ran) in other.lines.items())
        )

    def absorb(self, other: "Survey") -> None:
        self.computed_names |= other.computed_names
        self.opened |= other.opened
        self.identified |= other.identified
        for key, (code, ran) in other.lines.items():
            self.lines.setdefault(key, (code, set()))[1].update(ran)

    def lines_of(self, code: CodeType) -> Iterator[tuple[int, Line]]:
        """Those that ran."""
        reads = reads_of(code)
        return ((number or code.co_firstlineno, reads.line(number)) for number in self.lines[id(code)][1])

    def names(self) -> set[str]:
        """Of every attribute that may have been read or written, on whichever object."""
        lines = (line for code, _ in self.lines.values() for _, line in self.lines_of(code))
        return self.computed_names.union(*SUMMARISED.values(), *(line.names for line in lines))

    def line_that_names(self, name: str) -> tuple[str, int] | None:
        """By preference one that assigns to it, and one of the user's."""
        found = [
            (name not in line.stores, "torchless" in code.co_filename, code.co_filename, number)
            for code, _ in self.lines.values()
            for number, line in self.lines_of(code)
            if name in line.names or any(path[0] == name for path in line.paths)
        ]
        return min(found, key=lambda each: each[:2])[2:] if found else None


class Surveyor:
    """Makes the survey of one call."""

    def __init__(self, refuse: Callable[[str], None]) -> None:
        self.survey, self._refuse = Survey(), refuse
        self._tracers: dict[int, Tracer | None] = {}
        self._library_tracers: dict[int, Tracer] = {}
        self._catching: set[int] = set()
        self._codes: list[CodeType] = []  # which keeps their identities
        self._outer, self._trace = sys.gettrace(), self._call_tracer()

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with _watching_builtins(self):
            try:
                sys.settrace(self._trace)
                return function(*args, **kwargs)
            finally:
                was_following = self.stop()
                if not was_following:
                    self._refuse("sets a trace function")

    def stop(self) -> bool:
        if is_following := sys.gettrace() is self._trace:
            sys.settrace(self._outer)
        return is_following

    def _call_tracer(self) -> Tracer:
        known, meet = self._tracers.get, self._meet

        def on_call(frame: FrameType, event: str, argument: Any) -> Tracer | None:
            tracer = known(id(frame.f_code), _UNSEEN)
            return meet(frame) if tracer is _UNSEEN else tracer

        return on_call

    def _meet(self, frame: FrameType) -> Tracer | None:
        code, module, caller = frame.f_code, str(frame.f_globals.get("__name__")), frame.f_back
        if caller is not None and caller.f_code is _REPORTING["getattr"].__code__:
            caller = caller.f_back
        by_user = caller is not None and (caller.f_trace is not None or caller.f_code is Surveyor.call.__code__)
        if module.startswith("torchless.engine."):
            if by_user and module not in _STEADY_ENGINE:
                self._refuse("asks a device about its state, or changes that")
            return None
        package, tracer = module.partition(".")[0], None
        if module in _OBSTACLES:
            self._refuse(_OBSTACLES[module])
        elif is_trusted_module(module) or package == "numpy" or code.co_qualname in _IMPORTING_AGAIN:
            pass
        elif is_library(module):
            if by_user and id(code) not in self._library_tracers:
                self._library_tracers[id(code)] = self._line_tracer(code)
            return self._library_tracers[id(code)] if by_user else None
        elif not by_user and _serves_engine(frame):
            return None
        elif code not in SUMMARISED:
            tracer = self._line_tracer(code)
        self._codes.append(code)
        self._tracers[id(code)] = tracer
        return tracer

    def _line_tracer(self, code: CodeType) -> Tracer:
        ran: set[int | None] = {None}
        self.survey.lines[id(code)] = code, ran
        note, opened = ran.add, self.survey.opened
        variables = reads_of(code).opened()
        if reads_of(code).may_catch_index_errors:
            self._catching.add(id(code))

        def on_line(frame: FrameType, event: str, argument: Any) -> Tracer:
            note(frame.f_lineno)
            return on_line

        def on_line_that_opens(frame: FrameType, event: str, argument: Any) -> Tracer:
            note(frame.f_lineno)
            opened.update(map(type, map(frame.f_locals.get, variables)))
            return on_line_that_opens

        return on_line_that_opens if variables else on_line

    def _frames(self) -> Iterator[FrameType]:
        """Those of the call that are followed, innermost first."""
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame.f_code is not Surveyor.call.__code__:
            if id(frame.f_code) in self.survey.lines:
                yield frame
            frame = frame.f_back

    def may_catch_index_errors(self) -> bool:
        return bool(self._catching) and any(id(frame.f_code) in self._catching for frame in self._frames())

    def here(self, text: str) -> Reason:
        for frame in self._frames():
            if not is_facade(frame.f_globals.get("__name__")):
                return Reason(text, frame.f_code.co_filename, frame.f_lineno)
        return Reason(text)


def _serves_engine(frame: FrameType | None) -> bool:
    """As a driver's binding does, or the code that tinygrad generates."""
    while frame is not None and frame.f_trace is None and frame.f_code is not Surveyor.call.__code__:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(("torchless.engine.", "tinygrad.")) and module not in _STEADY_ENGINE:
            return True
        frame = frame.f_back
    return False


# No trace function sees a built-in's arguments, so while a survey runs these report what they are given.

_lock = fork_safe_lock()
_surveyors: dict[int, Surveyor] = {}
WATCHED_BUILTINS = {name: getattr(builtins, name) for name in "getattr hasattr setattr delattr vars id hash".split()}


def _reporting(original: Callable[..., Any]) -> Callable[..., Any]:
    def report(*args: Any) -> Any:
        caller = sys._getframe(1)
        if not args:  # `vars()`
            return caller.f_locals if original is WATCHED_BUILTINS["vars"] else original()
        if caller.f_trace is not None and (surveyor := _surveyors.get(get_ident())) is not None:
            if original.__name__ in ("id", "hash"):
                if not is_facade(caller.f_globals.get("__name__")) and not is_constant(args[0]):
                    surveyor.survey.identified.add(type(args[0]) if original is id else object)
            elif len(args) == 1 or args[1] in WHOLE_OBJECT:
                surveyor.survey.opened.add(ModuleType if isinstance(args[0], ModuleType) else type(args[0]))
            else:
                surveyor.survey.computed_names.add(args[1])
        return original(*args)

    return report


_REPORTING = {name: _reporting(original) for name, original in WATCHED_BUILTINS.items()}


@contextlib.contextmanager
def _watching_builtins(surveyor: Surveyor) -> Iterator[None]:
    try:
        with _lock:
            if not _surveyors:
                vars(builtins).update(_REPORTING)
            _surveyors[get_ident()] = surveyor
        yield
    finally:
        with _lock:
            _surveyors.pop(get_ident(), None)
            if not _surveyors:
                builtins.__dict__.update(WATCHED_BUILTINS)
