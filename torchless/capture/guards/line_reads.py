"""What each line of a function's bytecode names. Only lines that ran are decoded, and not by `dis`, which is slow."""

import opcode
import re
import sys
import weakref
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_GLOBAL_ACCESS = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL")
_DYNAMIC_SCOPE = ("LOAD_NAME", "STORE_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "LOAD_BUILD_CLASS")
_FLAG_BITS = {"LOAD_GLOBAL": 1, "LOAD_ATTR": int(sys.version_info >= (3, 12)), "LOAD_SUPER_ATTR": 2}  # below the index
_CATCH_INDEX_ERRORS = {"BaseException", "Exception", "IndexError", "LookupError", "RuntimeError", "suppress"}
_BARE_EXCEPT = bytes([opcode.opmap["PUSH_EXC_INFO"], 0, opcode.opmap["POP_TOP"]])
_FORMATTED_ATTRIBUTE = re.compile(r"\.(\w+)(?=[^{}]*})")
_NAMED = frozenset(opcode.hasname)

IS_KNOWN_BYTECODE = sys.version_info < (3, 15)
WHOLE_OBJECT = frozenset(
    "__dict__ __getattribute__ __setattr__ __delattr__ __reduce__ __reduce_ex__ __getstate__".split()
)
"""Through these, code reaches attributes that it does not name."""
_BEYOND_GUARDS = frozenset("__globals__ __closure__ __subclasses__ __builtins__ tb_frame gi_frame tofile".split())


class Import(NamedTuple):
    module: str
    level: int
    members: tuple[str, ...]


class Line:
    __slots__ = ("imports", "names", "obstacle", "opened", "paths", "stores")

    def __init__(self) -> None:
        self.paths: list[list[str]] = []  # a global, and the attributes that are then taken from it in a row
        self.imports: list[Import] = []
        self.names: set[str] = set()  # of attributes
        self.stores: set[str] = set()
        self.opened: set[str] = set()  # the variables whose objects it may use as a whole
        self.obstacle: str | None = None  # why no guard can cover it


class Reads:
    def __init__(self, code: CodeType) -> None:
        self._bytes, self._names, self._constants = code.co_code, code.co_names, code.co_consts
        self._locals = code.co_varnames
        self._variables = {*code.co_varnames, *code.co_cellvars, *code.co_freevars} - {"__class__"}
        self._lines: dict[int | None, Line] = {}
        self._ranges: dict[int | None, list[list[int]]] = {}
        for start, end, number in code.co_lines():
            ranges = self._ranges.setdefault(number, [])
            if ranges and ranges[-1][1] == start:
                ranges[-1][1] = end
            else:
                ranges.append([start, end])
        self.inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        self.opens_objects = not WHOLE_OBJECT.isdisjoint(code.co_names)
        self.may_catch_index_errors = bool(code.co_exceptiontable) and (
            not _CATCH_INDEX_ERRORS.isdisjoint(code.co_names) or _BARE_EXCEPT in self._bytes
        )

    def opened(self) -> set[str]:
        return set().union(*(self.line(number).opened for number in self._ranges)) if self.opens_objects else set()

    def line(self, number: int | None) -> Line:
        if number not in self._lines:
            line = Line()
            for start, end in self._ranges.get(number, ()):
                self._decode(line, self._instructions(start, end))
            self._lines[number] = line
        return self._lines[number]

    def _instructions(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        extension = 0
        for operation, argument in zip(self._bytes[start:end:2], self._bytes[start + 1 : end : 2]):
            if operation == opcode.EXTENDED_ARG:
                extension = (extension | argument) << 8
            elif operation:  # the others are room for the interpreter's caches
                yield operation, extension | argument
                extension = 0

    def _decode(self, line: Line, instructions: Iterator[tuple[int, int]]) -> None:
        path: list[str] | None = None
        constants: list[Any] = [None, ()]
        previous = "", 0
        for operation, argument in instructions:
            kind = opcode.opname[operation]
            path = path if kind in _ATTRIBUTE_LOADS else None
            if kind in _DYNAMIC_SCOPE:
                line.obstacle = "defines a class"
            elif operation in _NAMED:
                name = self._names[argument >> _FLAG_BITS.get(kind, 0)]
                if kind in _GLOBAL_ACCESS:
                    line.paths.append(path := [])
                elif kind == "IMPORT_NAME":
                    line.imports.append(Import(name, constants[-2], constants[-1] or ()))
                else:
                    self._note_attribute(line, name, *previous)
                if path is not None:
                    path.append(name)
                if kind.startswith(("STORE", "DELETE")):
                    line.stores.add(name)
            elif kind in ("LOAD_CONST", "LOAD_SMALL_INT"):
                constants.append(self._constants[argument] if kind == "LOAD_CONST" else argument)
                line.names.update(self._names_in(constants[-1]))
            elif kind == "MATCH_CLASS":
                line.names.update(constants[-1])
                line.obstacle = "matches a class's attributes by position" if argument else line.obstacle
            previous = kind, argument

    def _note_attribute(self, line: Line, name: str, previous: str, argument: int) -> None:
        line.names.add(name)
        if name == "__dict__" and previous in ("LOAD_FAST", "LOAD_FAST_BORROW"):
            line.opened.add(self._locals[argument])
        elif name in _BEYOND_GUARDS or (
            name == "__dict__" and "LOAD_FAST" not in previous and previous != "LOAD_DEREF"
        ):
            line.obstacle = f"uses {name}"
        elif name in WHOLE_OBJECT:
            line.opened |= self._variables

    def _names_in(self, constant: object) -> list[str]:
        """The attributes that a string may stand for, in `"{0.size}".format` or in `object.__setattr__`."""
        if not isinstance(constant, str):
            return []
        return _FORMATTED_ATTRIBUTE.findall(constant) if "{" in constant else [constant] * self.opens_objects


_known: dict[int, Reads] = {}  # by identity, since hashing code is slow


def reads_of(code: CodeType) -> Reads:
    if id(code) not in _known:
        _known[id(code)] = Reads(code)
        weakref.finalize(code, _known.pop, id(code), None).atexit = False
    return _known[id(code)]
