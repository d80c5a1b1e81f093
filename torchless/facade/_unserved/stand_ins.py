"""Objects that bear what a library does with a name while it is imported, and raise `UnsupportedError` on use."""

import ast
import builtins
import sys
import typing
from collections.abc import Callable, Iterable
from types import FrameType, FunctionType, GenericAlias, SimpleNamespace
from typing import Any, NoReturn

from torch._refusal import refusal, refusing
from torch._switches import patcher
from torch._unserved import askers, policy, swallowed
from torch._unserved.inventory import Entry
from torchless.core.dispatch.native_enum import NativeEnum
from torchless.errors import UnsupportedAttributeError, UnsupportedImportError

_ADDITIONS = ("add", "append", "extend", "insert", "update", "setdefault", "discard", "clear")


def stand_in(entry: Entry, shown: str) -> Any:
    """`shown` is the name by which the program knows it."""
    module, name = entry.home
    details = entry.details.split(",") if entry.details else []
    match entry.kind:
        case "function":
            return _function(module, name, shown)
        case "class":
            return _class(module, name, shown, details)
        case "enum":
            return NativeEnum(name, _values(details), module=module)  # type: ignore[call-arg]
        case "error":
            return type(name, (getattr(builtins, entry.details, Exception),), {"__module__": module})
        case "typevar":
            return typing.TypeVar(name)
        case "constant":
            return ast.literal_eval(entry.details)
        case "settings":
            return SimpleNamespace(**_values(details))
        case "patch":
            return patcher(vars(sys.modules[module]))
    return Value(module, name, shown)


def _values(details: list[str]) -> dict[str, Any]:
    """A member whose value was not recorded stands for itself."""
    pairs = (each.partition("=") for each in details)
    return {key: ast.literal_eval(value) if value else key for key, _, value in pairs}


def _refuse(module: str, shown: str) -> NoReturn:
    """Code that can do without a name expects the error that its absence would raise, so this is that one too."""
    error, frame = refusal(shown, policy.advice(module, shown)), askers.user_frame()
    if askers.expects_attribute_error(frame):
        error = UnsupportedAttributeError(*error.args)
    elif askers.is_inside_import(frame):
        error = UnsupportedImportError(*error.args)
    raise swallowed.noted(error)


def _unchanged(target: Any, *args: Any, **kwargs: Any) -> Any:
    return target


def _decoration(module: str, shown: str, args: tuple[Any, ...], caller: FrameType) -> Any:
    """The answer to a call that is part of a decorator, and None to any other call."""

    def wrap(target: Any) -> Any:
        name = getattr(target, "__name__", "a function")  # what the decorator would have made refuses in its turn
        return (_class if isinstance(target, type) else _function)(module, name, f"{shown}, which decorates {name},")

    decorate = _unchanged if policy.is_inert(module) else wrap
    when = askers.decorating(caller)
    takes_function = when is None and len(args) == 1 and isinstance(args[0], FunctionType)
    if takes_function and askers.keeps_result(caller) and askers.is_inside_import(caller):
        return wrap(args[0])  # a library's own decorator passes its function on
    return decorate if when == "next" else decorate(args[0]) if when == "now" and args else None


def _function(module: str, name: str, shown: str) -> Callable[..., Any]:
    is_inert = policy.is_inert(module)

    def function(*args: Any, **kwargs: Any) -> Any:
        if "register" in name:
            if is_inert:
                return args[0] if len(args) == 1 and isinstance(args[0], FunctionType | type) else _unchanged
        elif (answer := _decoration(module, shown, args, sys._getframe(1))) is not None:
            return answer
        elif is_inert and "." in name and askers.is_importing(sys._getframe(1)):  # such as `Observer.with_args(...)`
            return Value(module, name, shown)
        _refuse(module, shown)

    function.__module__, function.__qualname__, function.__name__ = module, name, name.rpartition(".")[2]
    function.__doc__ = str(refusal(shown, policy.advice(module, shown)))
    vars(function)["_refuses"] = True
    return function


def _class(module: str, name: str, shown: str, members: Iterable[str] = ()) -> type:
    def new(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        if (answer := _decoration(module, shown, args, sys._getframe(1))) is not None:
            return answer
        if policy.is_inert(module) and askers.is_importing(sys._getframe(1)):  # a default, or an entry of a table
            return Value(module, name, shown)
        _refuse(module, shown)

    body = {each: staticmethod(_function(module, f"{name}.{each}", f"{shown}.{each}")) for each in members}
    return refusing(module, name, policy.advice(module, shown), **body, __new__=new)


class Value:
    """Stands for a table, a flag, a type's alias or an instance. It can be named and passed on, and not read."""

    _refuses = True

    def __init__(self, module: str, name: str, shown: str) -> None:
        self.__module__, self.__qualname__, self._shown = module, name, shown

    def __repr__(self) -> str:
        return f"<{self._shown}, which torchless does not serve>"

    def __reduce__(self) -> str:
        return self.__qualname__

    def _use(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse(self.__module__, self._shown)

    __call__ = __bool__ = __iter__ = __len__ = __contains__ = __index__ = __float__ = __fspath__ = _use
    __enter__ = __exit__ = __lt__ = __le__ = __gt__ = __ge__ = __add__ = __radd__ = _use

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if policy.is_inert(self.__module__):
            if name in _ADDITIONS or "register" in name:
                return lambda *args, **kwargs: _unchanged
            if askers.is_importing(sys._getframe(1)):
                return _function(self.__module__, f"{self.__qualname__}.{name}", f"{self._shown}.{name}")
        self._use()

    def __setitem__(self, key: Any, value: Any) -> None:
        if not policy.is_inert(self.__module__):
            self._use()

    def __getitem__(self, key: Any) -> Any:
        if not self.__qualname__.lstrip("_")[:1].isupper() or self.__qualname__.isupper():
            self._use()
        return GenericAlias(self, key)  # type: ignore[arg-type]  # it is named as a type is

    def __or__(self, other: Any) -> Any:
        return typing.Union[self, other]  # noqa: UP007

    __ror__ = __or__
