"""What the code that asks for a name is doing with it, read from its bytecode."""

import dis
import itertools
import sys
import traceback
from functools import lru_cache
from types import CodeType, FrameType

from torch._unserved import is_ours, program_frame

_ABSENCE_ERRORS = ("ImportError", "ModuleNotFoundError", "AttributeError", "Exception", "BaseException", "")  # or bare
_STATEMENTS = ("IMPORT_NAME", "IMPORT_FROM", "LOAD_ATTR", "LOAD_METHOD")


def user_frame() -> FrameType:
    """The innermost frame that is neither ours nor the import system's."""
    frame = sys._getframe(1)
    while frame.f_back and is_ours(frame):
        frame = program_frame(frame.f_back)
    return frame


@lru_cache(32)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


def _current(code: CodeType, offset: int) -> dis.Instruction:
    return next(each for each in reversed(_instructions(code)) if each.offset <= offset)


def is_taking_from_module(frame: FrameType) -> bool:
    """Whether it is at `from module import name`."""
    return frame.f_code.co_code[frame.f_lasti] == dis.opmap["IMPORT_FROM"]


def is_importing(frame: FrameType) -> bool:
    """Whether it is the body of a module that is being imported, or of a class in one."""
    while frame.f_back and not frame.f_code.co_flags & 1 and frame.f_code.co_name != "<module>":  # 1: a function
        frame = frame.f_back
    return frame.f_code.co_name == "<module>" and getattr(frame.f_globals.get("__spec__"), "_initializing", False)


def is_inside_import(frame: FrameType) -> bool:
    return any(is_importing(each) for each, _ in traceback.walk_stack(frame))


def expects_attribute_error(frame: FrameType) -> bool:
    return _asks(frame.f_code, frame.f_lasti) or "AttributeError" in _caught(frame.f_code, frame.f_lasti)


def is_probing(frame: FrameType) -> bool:
    """Whether it is ready for the name to be missing: `hasattr`, `getattr` with a default, `find_spec`, or a `try`."""
    return _is_probe(frame.f_code, frame.f_lasti)


@lru_cache(1024)
def _is_probe(code: CodeType, offset: int) -> bool:
    if _current(code, offset).opname in _STATEMENTS:
        return not _caught(code, offset).isdisjoint(_ABSENCE_ERRORS)
    return _asks(code, offset)


@lru_cache(1024)
def _asks(code: CodeType, offset: int) -> bool:
    # A call starts at the same place in the source as the expression that gives its function.
    current = _current(code, offset)
    callee = {each.argval for each in _instructions(code) if "LOAD" in each.opname and _start(each) == _start(current)}
    return bool(callee & {"hasattr", "find_spec"}) or ("getattr" in callee and current.arg == 3)


def _start(instruction: dis.Instruction) -> object:
    return instruction.positions and (instruction.positions.lineno, instruction.positions.col_offset)


@lru_cache(1024)
def _caught(code: CodeType, offset: int) -> set[object]:
    """The names in the first `except` clause of each `try` around an instruction. A bare one gives `""`."""
    for entry in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        if entry.start <= offset < entry.end:
            outer = _caught(code, entry.target) if entry.target > offset else set()
            first, *handler = (each for each in _instructions(code) if each.offset >= entry.target)
            if first.opname != "PUSH_EXC_INFO":
                return outer
            clause = itertools.takewhile(lambda each: each.opname.startswith(("LOAD", "BUILD")), handler)
            return outer | (
                {""}
                if handler[0].opname == "POP_TOP"
                else {each.argval for each in clause if "CONST" not in each.opname}
            )
    return set()


def keeps_result(frame: FrameType) -> bool:
    """Of the call that it is making."""
    following = next(each for each in _instructions(frame.f_code) if each.offset > frame.f_lasti)
    return following.opname != "POP_TOP"


def decorating(frame: FrameType) -> str | None:
    """`"now"` at the call that `@decorator` makes, and `"next"` at the first call of `@decorator(...)`."""
    current = _current(frame.f_code, frame.f_lasti)
    # Applying a decorator has the position of the decorator's own expression, which no other call shares.
    same = [each for each in _instructions(frame.f_code) if each.positions == current.positions]
    calls = [each for each in same if each.opname in ("CALL", "CALL_KW", "CALL_FUNCTION_EX")]
    if not calls or calls[-1].arg != 0:
        return None
    if calls[-1].offset > current.offset:
        return "next"
    return "now" if any("LOAD" in each.opname for each in same) else None
