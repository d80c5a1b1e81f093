"""Whether torchless has a name. The facade itself answers, and so the registry that serves the ops."""

import contextlib
from collections.abc import Iterator
from enum import Enum
from importlib import import_module
from types import CodeType, FunctionType, ModuleType

from torchless import hook


class Support(Enum):
    SUPPORTED = "supported"
    LEAVES_GPU = "leaves_gpu"
    UNSUPPORTED = "unsupported"


_ABSENT = object()


def support_of(name: str) -> Support:
    """`name` is dotted and starts with `torch`. What follows a function or a value in it is not checked."""
    hook.activate()
    from torch._refusal import is_refusing

    value: object = import_module("torch")
    for part in name.split(".")[1:]:
        if not isinstance(value, ModuleType | type):
            break
        value = _member(value, part)
        if value is _ABSENT or is_refusing(value):
            return Support.UNSUPPORTED
    return Support.LEAVES_GPU if _may_leave_gpu(value) else Support.SUPPORTED


def _member(owner: ModuleType | type, name: str) -> object:
    with contextlib.suppress(AttributeError, ImportError, NotImplementedError):
        return getattr(owner, name)
    if isinstance(owner, ModuleType):
        with contextlib.suppress(ImportError):
            return import_module(f"{owner.__name__}.{name}")
    return _ABSENT


def _may_leave_gpu(op: object) -> bool:
    """Whether the op's code leads to the one function that takes values off a GPU, so that no list can go stale."""
    from torchless.core.host import note_departure

    seen: set[FunctionType] = set()
    pending = [op]
    while pending:
        function = pending.pop()
        function = getattr(function, "implementation", function) if isinstance(function, FunctionType) else None
        if isinstance(function, FunctionType) and function not in seen and function.__module__.startswith("torch"):
            seen.add(function)
            pending += _mentioned(function, function.__code__)
    return note_departure in seen


def _mentioned(function: FunctionType, code: CodeType) -> Iterator[object]:
    """The globals, the members of modules, and the enclosed variables that some of a function's code names."""
    for value in (function.__globals__.get(name) for name in code.co_names):
        yield from map(vars(value).get, code.co_names) if isinstance(value, ModuleType) else [value]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not assigned yet
            yield cell.cell_contents
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _mentioned(function, constant)
