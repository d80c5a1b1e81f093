"""What the code that asks for a name is doing with it, read from its bytecode."""

import dis
import itertools
from functools import lru_cache
from types import CodeType, FrameType

_ABSENCE_ERRORS = {"ImportError", "ModuleNotFoundError", "AttributeError", "Exception", "BaseException"}
_STATEMENTS = ("IMPORT_NAME", "IMPORT_FROM", "LOAD_ATTR", "LOAD_METHOD")


def program_frame(frame: FrameType) -> FrameType:
    """The first frame, from this one outwards, that is not of the import system."""
    while frame.f_back and frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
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


def is_probing(frame: FrameType) -> bool:
    """Whether it is ready for the name to be missing: `hasattr`, `getattr` with a default, `find_spec`, or a `try`."""
    return _is_probe(frame.f_code, frame.f_lasti)


@lru_cache(1024)
def _is_probe(code: CodeType, offset: int) -> bool:
    current = _current(code, offset)
    if current.opname in _STATEMENTS:
        return _catches_absence(code, offset)
    # A call starts at the same place in the source as the expression that gives its function.
    callee = {each.argval for each in _instructions(code) if "LOAD" in each.opname and _start(each) == _start(current)}
    return bool(callee & {"hasattr", "find_spec"}) or ("getattr" in callee and current.arg == 3)


def _start(instruction: dis.Instruction) -> object:
    return instruction.positions and (instruction.positions.lineno, instruction.positions.col_offset)


def _catches_absence(code: CodeType, offset: int) -> bool:
    for entry in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        if entry.start <= offset < entry.end:
            first, *handler = (each for each in _instructions(code) if each.offset >= entry.target)
            if first.opname == "PUSH_EXC_INFO":
                clause = list(itertools.takewhile(lambda each: each.opname.startswith(("LOAD", "BUILD")), handler))
                is_bare = handler[0].opname == "POP_TOP"
                if is_bare or any(each.argval in _ABSENCE_ERRORS for each in clause):
                    return True
            return entry.target > offset and _catches_absence(code, entry.target)
    return False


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
