"""A shadow is what is known of an object: that it varies, which of its items do, the object itself, or nothing."""

import functools
import inspect
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torchless.capture.guards.operands import UNKNOWN, attribute
from torchless.capture.reports import Reason


class Source:
    """An argument, or a read of a tensor, which has a `refusal`. It is pinned once the Python may use its value."""

    def __init__(self, refusal: Reason | None = None) -> None:
        self.refusal, self.is_pinned, self.is_tested = refusal, False, False


class Varying(NamedTuple):
    value: Any  # in this call
    sources: frozenset[Source]  # all arguments, or all reads
    place: int  # among a replay's numbers, or for what comes from reads, among the results

    @property
    def is_read(self) -> bool:
        return next(iter(self.sources)).refusal is not None


class Items(list[Any]):
    """The shadows of a tuple's or a list's items."""


class Entries(dict[Any, Any]):
    """The shadows of a dictionary's values."""


class Method(NamedTuple):
    """Of an object that is a container's shadow, or unknown."""

    holder: Any
    name: str


class Super(NamedTuple):
    cls: Any
    instance: Any


def leaves(shadow: Any) -> Iterator[Varying]:
    """The values in it that still vary."""
    if (kind := type(shadow)) is Varying:
        if not all(source.is_pinned for source in shadow.sources):
            yield shadow
    elif kind is Items or kind is Entries or kind is Method:
        for part in shadow.values() if kind is Entries else shadow:
            yield from leaves(part)


def varies(shadow: Any) -> bool:
    return next(leaves(shadow), None) is not None


def current(shadow: Any) -> Any:
    """Of an item. A container that no longer varies may have been changed unseen."""
    return UNKNOWN if type(shadow) in (Items, Entries) and not varies(shadow) else shadow


def known(shadow: Any) -> Any:
    """The object in this call, or `UNKNOWN`."""
    return shadow.value if type(shadow) is Varying else UNKNOWN if type(shadow) in _SHADOWS else shadow


_SHADOWS = (Items, Entries, Method, Super)


def member(holder: Any, name: str) -> Any:
    """An attribute, as far as it can be found without running any code."""
    if type(holder) is Super:
        classes = type(holder.instance).__mro__
        later = classes[classes.index(holder.cls) + 1 :] if holder.cls in classes else ()
        found = next((vars(cls)[name] for cls in later if name in vars(cls)), None)
        return types.MethodType(found, holder.instance) if type(found) is types.FunctionType else UNKNOWN
    if (holder := known(holder)) is UNKNOWN:
        return Method(UNKNOWN, name)
    if (found := attribute(holder, name)) is not UNKNOWN:
        return found
    is_plain = type(inspect.getattr_static(type(holder), "__getattribute__", None)) is types.WrapperDescriptorType
    if is_plain and type(inspect.getattr_static(holder, name, None)) is types.FunctionType:
        return getattr(holder, name)
    return Method(UNKNOWN, name)


def resolved(callee: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Sequence[Any], dict[str, Any]]:
    """The same call, past the methods and partial applications that only pass its arguments on."""
    if type(callee) is types.MethodType:
        return resolved(callee.__func__, [callee.__self__, *args], kwargs)
    if type(callee) is functools.partial:
        return resolved(callee.func, [*callee.args, *args], callee.keywords | kwargs)
    call = next((vars(cls)["__call__"] for cls in type(callee).__mro__ if "__call__" in vars(cls)), None)
    return (call, [callee, *args], kwargs) if type(call) is types.FunctionType else (callee, args, kwargs)


def bound(code: types.CodeType, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """By parameter, for a call that Python has accepted."""
    names, count = code.co_varnames, code.co_argcount + code.co_kwonlyargcount
    parameters, extra = dict(zip(names[: code.co_argcount], args)), Entries()
    for name, shadow in kwargs.items():
        (parameters if name in names[code.co_posonlyargcount : count] else extra)[name] = shadow
    if code.co_flags & inspect.CO_VARARGS:
        parameters[names[count]], count = Items(args[code.co_argcount :]), count + 1
    if code.co_flags & inspect.CO_VARKEYWORDS:
        parameters[names[count]] = extra
    return parameters
