"""Follows a call's Python, to learn which lines ran and which attributes they asked for by a computed name."""

import contextlib
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any

from torchless.capture.guards import reflection
from torchless.capture.guards.line_reads import BEYOND_GUARDS, Line, reads_of
from torchless.capture.guards.object_kinds import is_constant, is_facade, is_library, is_trusted_module
from torchless.capture.guards.operands import LISTINGS, REGISTRIES, UNBOUND, UNKNOWN, evaluate
from torchless.capture.guards.reflection import Use
from torchless.capture.reports import Reason
from torchless.errors import OutOfMemoryError

TraceFunction = Callable[[FrameType, str, Any], Any]

HOOKS = "<hooks>"
RUNS_BACKWARD = frozenset(("apply", "release", HOOKS))
"""The attributes that a backward pass reads. `HOOKS` stands for all that makes it run more than a call's steps."""

_OBSTACLES = {"torchless.core.autograd.handles": "registers a hook"}
_STEADY_ENGINE = ("torchless.engine.backends.discovery", "torchless.engine.compiled", "torchless.engine.signals")
_IMPORTING_AGAIN = ("_handle_fromlist", "ModuleSpec.parent")
_READ_BY_TRUSTED = {  # functions of `inspect` and `typing`, with the attributes that they read
    "_signature_from_function": ("__defaults__", "__kwdefaults__"),
    **dict.fromkeys(("annotation", "return_annotation", "get_type_hints"), ("__annotations__",)),
}
_CHANCE_ERRORS = (MemoryError, OutOfMemoryError, KeyboardInterrupt)
_SHOWING_ADDRESSES = ("identity", "hash", "text", "remainder")
_UNSEEN: Any = object()
_FORMATTED_ATTRIBUTE = re.compile(r"\.(\w+)(?=[^{}]*})")
_PASSING_ERRORS_ON = (contextlib._GeneratorContextManager.__exit__.__code__, contextlib.nullcontext.__exit__.__code__)


class Trace:
    def __init__(self) -> None:
        self.lines: dict[int, tuple[CodeType, set[int | None]]] = {}  # by the code's identity
        self.computed_names: set[str] = set()
        self.opened: set[type] = set()  # their instances may have been used as a whole. `object` stands for any
        self.identified: set[type] = set()  # `id` or `hash` was taken of their instances, or of any
        self.makes_text = False  # of an object, which may show an address
        self.readers: set[int] = set()  # the identities of the code that was running when a tensor was read
        self.exits_may_catch = False  # it uses a context manager that may act on an error

    def covers(self, other: "Trace") -> bool:
        return (
            other.computed_names <= self.computed_names
            and other.opened <= self.opened
            and other.identified <= self.identified
            and other.readers <= self.readers
            and other.makes_text <= self.makes_text
            and all(key in self.lines and ran <= self.lines[key][1] for key, (_, ran) in other.lines.items())
        )

    def absorb(self, other: "Trace") -> None:
        self.computed_names |= other.computed_names
        self.opened |= other.opened
        self.identified |= other.identified
        self.readers |= other.readers
        self.makes_text |= other.makes_text
        for key, (code, ran) in other.lines.items():
            self.lines.setdefault(key, (code, set()))[1].update(ran)

    def lines_of(self, code: CodeType) -> Iterator[tuple[int, Line]]:
        """The lines of this code that ran."""
        reads = reads_of(code)
        return ((number or code.co_firstlineno, reads.line(number)) for number in self.lines[id(code)][1])

    def names(self) -> set[str]:
        """The name of every attribute that may have been read or written, on any object."""
        lines = (line for code, _ in self.lines.values() for _, line in self.lines_of(code))
        return self.computed_names.union(*REGISTRIES.values(), *(line.names for line in lines))

    def line_that_names(self, name: str) -> tuple[str, int] | None:
        """A line that names an attribute, for messages: by preference one that assigns it, in the user's code."""
        found = [
            (name not in line.stores, "torchless" in code.co_filename, code.co_filename, number)
            for code, _ in self.lines.values()
            for number, line in self.lines_of(code)
            if name in line.names or any(path[0] == name for path in line.paths)
        ]
        return min(found, key=lambda each: each[:2])[2:] if found else None


class Tracer:
    """Makes the trace of one call."""

    def __init__(self, refuse: Callable[[str], None]) -> None:
        self.trace, self._refuse = Trace(), refuse
        self._tracers: dict[int, TraceFunction | None] = {}
        self._library_tracers: dict[int, TraceFunction] = {}
        self.effects: Callable[[], Any] = tuple  # changes when the call launches a kernel or sets a `.grad`
        self._codes: list[CodeType] = []  # which keeps their identities
        self._trace = self._call_tracer()

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The thread must have no trace function of its own."""
        try:
            sys.settrace(self._trace)
            return function(*args, **kwargs)
        finally:
            if not self.stop():
                self._refuse("sets a trace function")

    def wrap_frames(self, entered: Callable[[FrameType, TraceFunction, bool], TraceFunction]) -> None:
        """`entered` is to choose each traced frame's trace function. It is told whether the frame is the outermost."""
        inner = self._trace

        def on_call(frame: FrameType, event: str, argument: Any) -> TraceFunction | None:
            if (tracer := inner(frame, event, argument)) is None:
                return None
            return entered(frame, tracer, frame.f_back is not None and frame.f_back.f_code is Tracer.call.__code__)

        self._trace = on_call

    def stop(self) -> bool:
        if is_following := sys.gettrace() is self._trace:
            sys.settrace(None)
        return is_following

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_following = self.stop()
        try:
            yield
        finally:
            if was_following:
                sys.settrace(self._trace)

    def _call_tracer(self) -> TraceFunction:
        known, meet = self._tracers.get, self._meet

        def on_call(frame: FrameType, event: str, argument: Any) -> TraceFunction | None:
            tracer = known(id(frame.f_code), _UNSEEN)
            return meet(frame) if tracer is _UNSEEN else tracer

        return on_call

    def _meet(self, frame: FrameType) -> TraceFunction | None:
        code, module, caller = frame.f_code, str(frame.f_globals.get("__name__")), frame.f_back
        by_user = caller is not None and (caller.f_trace is not None or caller.f_code is Tracer.call.__code__)
        if module.startswith("torchless.engine."):
            if by_user and module not in _STEADY_ENGINE:
                self._refuse("asks a device about its state, or changes that")
            return None
        package, tracer = module.partition(".")[0], None
        if module in _OBSTACLES:
            self._refuse(_OBSTACLES[module])
        elif is_trusted_module(module) or package == "numpy" or code.co_qualname in _IMPORTING_AGAIN:
            self.trace.computed_names.update(_READ_BY_TRUSTED.get(code.co_name, ()))
        elif is_library(module):
            if by_user and id(code) not in self._library_tracers:
                self._library_tracers[id(code)] = self._line_tracer(code, module)
            return self._library_tracers[id(code)] if by_user else None
        elif not by_user and _serves_engine(frame):
            return None
        elif code not in REGISTRIES and all(code is not method.__code__ for method in LISTINGS):
            tracer = self._line_tracer(code, module)
        self._codes.append(code)
        self._tracers[id(code)] = tracer
        return tracer

    def _line_tracer(self, code: CodeType, module: str) -> TraceFunction:
        ran: set[int | None] = {None}
        self.trace.lines[id(code)] = code, ran
        reads, plain, is_ours = reads_of(code), set[int](), is_facade(module)
        if code.co_flags & inspect.CO_GENERATOR:  # which may be a context manager's
            self.trace.exits_may_catch |= not is_ours and bool(reads.handlers)
        elif code.co_name == "__exit__":
            self.trace.exits_may_catch |= not is_ours and code not in _PASSING_ERRORS_ON
        # No result of the facade's depends on an address, nor does one on a hash that is only returned to a dictionary.
        ignored = _SHOWING_ADDRESSES if is_ours else ("identity", "hash") if code.co_name == "__hash__" else ()

        def on_line(frame: FrameType, event: str, argument: Any) -> TraceFunction:
            if event == "exception":
                self._note_error(argument[1])
            if (number := frame.f_lineno) in plain:
                return on_line
            ran.add(number)
            if not (uses := [use for use in reads.line(number).uses if use.kind not in ignored]):
                plain.add(number)
            if not uses or event != "line":
                return on_line

            def after_line(frame: FrameType, event: str, argument: Any) -> TraceFunction:
                """The line may itself have given its operands their values, as a comprehension does."""
                self._note(uses, frame)
                following = on_line(frame, event, argument)
                return following if event == "line" else after_line

            self._note(uses, frame)
            return after_line

        return self._watching_cleanup(on_line, reads.cleanup_lines) if reads.cleanup_lines and not is_ours else on_line

    def _watching_cleanup(
        self, inner: TraceFunction, lines: frozenset[int | None], before: Any = None
    ) -> TraceFunction:
        """A replay that raises would skip a `finally` clause, which matters if the clause has effects."""

        def on_line(frame: FrameType, event: str, argument: Any) -> TraceFunction:
            self.trace.exits_may_catch |= before is not None and before != self.effects()
            now = self.effects() if event == "line" and frame.f_lineno in lines else None
            return self._watching_cleanup(inner(frame, event, argument), lines, now)

        return on_line

    def _note_error(self, error: BaseException) -> None:
        if isinstance(error, _CHANCE_ERRORS) or isinstance(error.__context__, MemoryError):
            self._refuse(f"meets {type(error).__name__}, which may not come again")

    def _note(self, uses: list[Use], frame: FrameType) -> None:
        trace = self.trace
        for kind, holder, name in uses:
            if kind == "attribute":
                self._note_attribute(evaluate(name, frame), lambda holder=holder: evaluate(holder, frame))  # type: ignore[misc]
            elif (value := evaluate(holder, frame)) is UNBOUND:
                pass
            elif kind == "whole":
                self._open(value)
            elif kind == "template":
                if value is UNKNOWN or value is str:
                    self._refuse("calls format on a string that no trace can see")
                elif issubclass(type(value), str):
                    for each in _FORMATTED_ATTRIBUTE.findall(value):
                        self._note_attribute(each, lambda: UNKNOWN)
            elif kind == "remainder":
                may_be_text = value is UNKNOWN or issubclass(type(value), (str, bytes))
                trace.makes_text |= may_be_text and not _has_no_address(evaluate(name, frame))
            elif not _has_no_address(value):
                if kind == "text":
                    trace.makes_text = True
                else:  # a tuple's hash is made of its items'
                    trace.identified.add(type(value) if kind == "identity" else object)

    def _note_attribute(self, name: Any, holder: Callable[[], Any]) -> None:
        if not issubclass(type(name), str):
            if name is UNKNOWN:
                self._refuse("asks for an attribute by a name that no trace can work out")
            return
        self.trace.computed_names.add(name := str.__str__(name))
        if name in reflection.WHOLE_OBJECT:
            self._open(holder())
        elif name in BEYOND_GUARDS or name in reflection.BY_NAME or name in reflection.FORMATTING:
            self._refuse(f"uses {name}")
        elif reflection.is_reflective_attribute(name):
            self.trace.makes_text = True

    def _open(self, holder: Any) -> None:
        if holder is not UNBOUND:
            self.trace.opened.add(ModuleType if issubclass(type(holder), ModuleType) else type(holder))

    def _frames(self) -> Iterator[FrameType]:
        """The call's traced frames, innermost first."""
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame.f_code is not Tracer.call.__code__:
            if id(frame.f_code) in self.trace.lines:
                yield frame
            frame = frame.f_back

    def may_catch(self, errors: tuple[type, ...]) -> bool:
        """Whether a function that is now running has an `except` clause for one of these. `Exception` is any."""
        return any(
            _may_catch(evaluate(classes, frame), errors)
            for frame in self._frames()
            for classes in reads_of(frame.f_code).handlers
        )

    def reader(self, method: str) -> FrameType | None:
        """The innermost frame, if it names this method of a tensor. All that lead to it become `readers`."""
        frames = list(self._frames())
        if not frames or method not in frames[0].f_code.co_names:
            return None
        self.trace.readers.update(id(frame.f_code) for frame in frames)
        return frames[0]

    def here(self, text: str) -> Reason:
        for frame in self._frames():
            if not is_facade(frame.f_globals.get("__name__")):
                return Reason(text, frame.f_code.co_filename, frame.f_lineno)
        return Reason(text)


def _serves_engine(frame: FrameType | None) -> bool:
    """Whether a frame works for the engine, as a driver's binding or tinygrad's generated code does."""
    while frame is not None and frame.f_trace is None and frame.f_code is not Tracer.call.__code__:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(("torchless.engine.", "tinygrad.")) and module not in _STEADY_ENGINE:
            return True
        frame = frame.f_back
    return False


def _has_no_address(value: Any) -> bool:
    return value is UNBOUND or is_constant(value) or issubclass(type(value), type)


def _may_catch(classes: Any, errors: tuple[type, ...]) -> bool:
    if type(classes) is tuple:
        return any(_may_catch(each, errors) for each in classes)
    return not isinstance(classes, type) or any(error is Exception or classes in error.__mro__ for error in errors)
