"""The simple expressions that a line hands to `getattr` and its like, and their values in a running frame.

No trace function sees a built-in's arguments. So they are evaluated a second time, as far as that needs no user's code.
"""

import abc
import inspect
import threading
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from torchless.capture.guards.object_kinds import MISSING, is_plain_value

UNKNOWN: Any = object()
"""The value of an expression that cannot be evaluated here. Its type, `object`, stands for any."""
UNBOUND: Any = object()
"""The value of one that has a variable with no value, so that the line cannot have evaluated it either."""

REGISTRIES: dict[types.CodeType, tuple[str, ...]] = {}
"""Each `__getattr__` that only looks in some dictionaries, with their names. The facade adds its own."""

LISTINGS: dict[Any, str] = {}
"""Each method that only lists a part of what one attribute holds, with its name. A guard compares just the list."""

_CONVERSIONS = (len, str, int)


class Operand(NamedTuple):
    kind: str  # "constant", "variable", "global", "attribute", "item", "call", "tuple", "operator" or "unknown"
    value: Any = None  # the constant, the name or the operator's function
    parts: tuple["Operand", ...] = ()

    def variables(self) -> set[str]:
        return {self.value} if self.kind == "variable" else set().union(*(part.variables() for part in self.parts))


OPAQUE = Operand("unknown")


def evaluate(operand: Operand, frame: types.FrameType) -> Any:
    kind, value, parts = operand
    if kind == "constant":
        return value
    if kind == "variable":
        return frame.f_locals.get(value, UNBOUND)
    if kind == "global":
        return frame.f_globals.get(value, frame.f_builtins.get(value, UNBOUND))
    found = [evaluate(part, frame) for part in parts]
    for marker in (UNBOUND, UNKNOWN):
        if any(part is marker for part in found):
            return marker
    if kind == "unknown":
        return UNKNOWN
    if kind == "tuple":
        return tuple(found)
    if kind == "attribute":
        return attribute(found[0], value)
    if kind == "item":
        is_plain = type(found[0]) in (dict, list, tuple, str) and is_plain_value(found[1])
        return _tried(found[0].__getitem__, found[1]) if is_plain else UNKNOWN
    if kind == "operator":
        return _tried(value, *found) if all(map(is_plain_value, found)) else UNKNOWN
    function, *arguments = found
    if function is len and arguments and type(arguments[0]) in (dict, list, tuple):
        return len(arguments[0])
    if function is type and len(arguments) == 1:
        return type(arguments[0])
    is_text_method = type(function) is types.BuiltinFunctionType and type(function.__self__) is str
    is_pure = is_text_method or any(function is each for each in _CONVERSIONS)
    return _tried(function, *arguments) if is_pure and all(map(is_plain_value, arguments)) else UNKNOWN


def _tried(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception:  # the line itself raises it, or has not yet given its variables their values
        return UNKNOWN


def attribute(holder: Any, name: str) -> Any:
    if is_plain_value(holder):
        return getattr(holder, name, UNKNOWN)
    if name in ("__name__", "__qualname__") and type(holder) in (type, abc.ABCMeta, types.FunctionType):
        return getattr(holder, name)
    if type(inspect.getattr_static(type(holder), "__getattribute__", None)) is not types.WrapperDescriptorType:
        return UNKNOWN
    if issubclass(type(holder), threading.local):  # whose attributes are not where `inspect` looks
        return UNKNOWN
    found = inspect.getattr_static(holder, name, MISSING)
    if found is vars(object)["__class__"]:
        return type(holder)
    if found is MISSING:
        fallback = getattr(inspect.getattr_static(type(holder), "__getattr__", None), "__code__", None)
        tables = [inspect.getattr_static(holder, each, None) for each in REGISTRIES.get(fallback, ())]  # type: ignore[arg-type]
        return next((table[name] for table in tables if type(table) is dict and name in table), UNKNOWN)
    if type(found) is types.MemberDescriptorType and not issubclass(type(holder), type):
        return _tried(found.__get__, holder)
    is_descriptor = inspect.getattr_static(type(found), "__get__", None) is not None
    return UNKNOWN if is_descriptor and type(holder) is not types.ModuleType else found
