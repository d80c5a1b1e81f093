"""Proves from its bytecode that a function changes nothing but its arguments, and reads nothing else, on any path."""

import dis
import functools
import gc
import types
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, cast

from torchless.capture.guards import object_kinds

_WRITING = ("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_DEREF", "DELETE_DEREF", "IMPORT_NAME", "STORE_ATTR", "DELETE_ATTR")
_DEEPEST = 8


class _Names(NamedTuple):
    globals: set[str]
    attributes: set[str]


def attributes_of(value: Any, allows_module: Callable[[Any], bool], depth: int = _DEEPEST) -> Collection[str] | None:
    """The attributes that it may take, which the caller has to judge. None if it can reach anything that changes."""
    found: set[str] = set()
    if type(value) is functools.partial:
        parts = [value.func, *value.args, *value.keywords.values()]
    elif type(value) is types.FunctionType and (names := _names_in(value.__code__)) is not None:
        scope, fallback = value.__globals__, cast(Any, value).__builtins__
        parts = [scope.get(name, fallback.get(name)) for name in names.globals]
        parts += gc.get_referents(*value.__closure__ or ())
        parts += [value.__defaults__, *(value.__kwdefaults__ or {}).values()]
        found |= names.attributes
    elif type(value) is types.ModuleType:
        return found if allows_module(value) else None
    else:
        return found if object_kinds.is_constant(value) or object_kinds.is_pure_native(value) else None
    for part in parts:
        if not depth or (inner := attributes_of(part, allows_module, depth - 1)) is None:
            return None
        found.update(inner)
    return found


@functools.lru_cache(256)
def _names_in(code: types.CodeType) -> _Names | None:
    """None if it may assign to more than its variables."""
    names = _Names(set(), set())
    for step in dis.get_instructions(code):
        if step.opname in _WRITING:
            return None
        if isinstance(step.argval, types.CodeType):
            if (inner := _names_in(step.argval)) is None:
                return None
            names.globals.update(inner.globals)
            names.attributes.update(inner.attributes)
        elif step.opcode in dis.hasname:
            (names.globals if step.opname == "LOAD_GLOBAL" else names.attributes).add(step.argval)
    return names
