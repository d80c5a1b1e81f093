"""What each line of a function's bytecode names. Only lines that ran are decoded."""

import dis
import functools
import itertools
import opcode
import weakref
from collections.abc import Iterable
from types import CodeType
from typing import Any, NamedTuple

from torchless.capture.guards import reflection
from torchless.capture.guards.bytecode import Decoder, Instruction, cleanup_lines
from torchless.capture.guards.operands import OPAQUE, Operand
from torchless.capture.guards.reflection import Use

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_GLOBAL_ACCESS = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL")
_DYNAMIC_SCOPE = ("LOAD_NAME", "STORE_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "LOAD_BUILD_CLASS")
_NAMED = frozenset(opcode.opname[each] for each in opcode.hasname)

BEYOND_GUARDS = frozenset(
    """__globals__ __closure__ __subclasses__ __builtins__ tb_frame gi_frame tofile ctypes __array_interface__
    cache_info""".split()
)
"""Attributes that lead to state which no guard compares."""


class Import(NamedTuple):
    module: str
    level: int
    members: tuple[str, ...]


class Line:
    __slots__ = ("imports", "names", "obstacle", "paths", "stores", "uses")

    def __init__(self) -> None:
        self.paths: list[list[str]] = []  # a global, and the attributes that are then taken from it in a row
        self.imports: list[Import] = []
        self.names: set[str] = set()  # of attributes
        self.stores: set[str] = set()
        self.uses: list[Use] = []  # what it reaches beyond those depends on values, which a trace must look at
        self.obstacle: str | None = None  # why no guard can cover it


class Reads:
    def __init__(self, code: CodeType) -> None:
        self._decoder = Decoder(code)
        self._instance = Operand("variable", code.co_varnames[0]) if code.co_argcount else OPAQUE
        self._has_handlers = bool(code.co_exceptiontable)
        self.cleanup_lines = cleanup_lines(code) if self._has_handlers else frozenset()
        self._lines: dict[int | None, Line] = {}
        self._ranges: dict[int | None, list[list[int]]] = {}
        for start, end, number in code.co_lines():
            ranges = self._ranges.setdefault(number, [])
            if ranges and ranges[-1][1] == start:
                ranges[-1][1] = end
            else:
                ranges.append([start, end])
        self.inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]

    @functools.cached_property
    def _labels(self) -> frozenset[int]:
        return frozenset(dis.findlabels(self._decoder.bytes))  # type: ignore[arg-type]

    @functools.cached_property
    def handlers(self) -> list[Operand]:
        """The classes of each `except` clause."""
        if not self._has_handlers:
            return []
        steps = list(self._decoder.instructions(0, len(self._decoder.bytes)))
        found = [use.holder for use in self._uses(0, len(self._decoder.bytes)) if use.kind == "handler"]
        # A clause starts where the handler does, or where the one before it did not match. A bare one drops the error.
        starts = {after.offset for step, after in itertools.pairwise(steps) if step.name == "PUSH_EXC_INFO"}
        starts |= {after.value for step, after in itertools.pairwise(steps) if step.name == "CHECK_EXC_MATCH"}
        is_bare = any(step.offset in starts and step.name in ("POP_TOP", "NOP") for step in steps)
        return found + [Operand("constant", BaseException)] * is_bare

    def line(self, number: int | None) -> Line:
        if number not in self._lines:
            line = Line()
            for start, end in self._ranges.get(number, ()):
                instructions = list(self._decoder.instructions(start, end))
                self._decode(line, instructions)
                if any(map(reflection.is_reflective, instructions)):
                    self._add_uses(line, self._uses(start, end))
            self._lines[number] = line
        return self._lines[number]

    def _uses(self, start: int, end: int) -> list[Use]:
        rest = self._decoder.instructions(start, len(self._decoder.bytes))
        return reflection.uses_in(rest, end, self._labels, self._instance)

    def _add_uses(self, line: Line, uses: Iterable[Use]) -> None:
        for use in uses:
            name = use.name.value if use.kind == "attribute" and use.name.kind == "constant" else None
            if type(name) is str and not reflection.is_reflective_attribute(name):
                self._note_attribute(line, name)
            elif use.kind != "handler":
                line.uses.append(use)

    def _decode(self, line: Line, instructions: Iterable[Instruction]) -> None:
        path: list[str] | None = None
        constants: list[Any] = [None, ()]
        for _, kind, argument, value in instructions:
            if kind == "EXTENDED_ARG":
                continue
            path = path if kind in _ATTRIBUTE_LOADS else None
            if kind in _DYNAMIC_SCOPE:
                line.obstacle = "defines a class"
            elif kind in _NAMED:
                if kind in _GLOBAL_ACCESS:
                    line.paths.append(path := [])
                elif kind == "IMPORT_NAME":
                    line.imports.append(Import(value, constants[-2], constants[-1] or ()))
                else:
                    self._note_attribute(line, value)
                if path is not None:
                    path.append(value)
                if kind.startswith(("STORE", "DELETE")):
                    line.stores.add(value)
            elif kind == "LOAD_CONST":
                constants.append(value)
            elif kind == "MATCH_CLASS":
                line.names.update(constants[-1])
                line.obstacle = "matches a class's attributes by position" if argument else line.obstacle

    def _note_attribute(self, line: Line, name: str) -> None:
        line.names.add(name)
        if name in BEYOND_GUARDS:
            line.obstacle = f"uses {name}"


_known: dict[int, Reads] = {}  # by identity, since hashing code is slow


def reads_of(code: CodeType) -> Reads:
    if id(code) not in _known:
        _known[id(code)] = Reads(code)
        weakref.finalize(code, _known.pop, id(code), None).atexit = False
    return _known[id(code)]
