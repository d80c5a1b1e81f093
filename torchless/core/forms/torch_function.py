"""`__torch_function__`: lets the classes of an op's arguments take the op over.

No op looks at its arguments' classes until a tensor of an overriding class has been made, or an op has rejected an
object that overrides.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable
from typing import Any

from torchless.core.tensor import Tensor
from torchless.core.tensor.thread_state import overridden


class _State(threading.local):
    subclasses = True
    modes = True


state = _State()
_ARITHMETIC = {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "mod": "remainder"}
_METHODS = {f"Tensor.__{name}__": name for name in "matmul neg abs ne lt le gt ge".split()}
_METHODS |= {f"Tensor.__{name}__": method for name, method in _ARITHMETIC.items()}
_METHODS |= {f"Tensor.__i{name}__": f"{method}_" for name, method in _ARITHMETIC.items()}
_METHODS |= {"Tensor.__radd__": "add", "Tensor.__rmul__": "mul"}
_PASSIVE = {Tensor, int, float, bool, str, slice, type(None)}


def suspended(modes: bool = False) -> contextlib.AbstractContextManager[None]:
    """Ignore the arguments' `__torch_function__`, and perhaps the modes too."""
    return overridden(state, subclasses=False, modes=state.modes and not modes)


def disabled(func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """The `__torch_function__` of a class, such as `Parameter`, whose ops give plain tensors."""
    with suspended():
        return func(*args, **(kwargs or {}))


def overrides(cls: type) -> bool:
    return cls not in _PASSIVE and getattr(cls, "__torch_function__", disabled) is not disabled


def overriders(arguments: Iterable[Any]) -> list[Any]:
    """One argument of each overriding class: subclasses before their bases, and otherwise from left to right."""
    found: list[Any] = []
    for argument in arguments if state.subclasses else ():
        for item in argument if isinstance(argument, list | tuple) else (argument,):
            if overrides(type(item)) and all(type(item) is not type(other) for other in found):
                bases = (at for at, other in enumerate(found) if isinstance(item, type(other)))
                found.insert(next(bases, len(found)), item)
    return found


def as_shown(function: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch shows these operators to `__torch_function__` as the methods that they stand for."""
    method = _METHODS.get(getattr(function, "op_name", ""))
    return function if method is None else getattr(Tensor, method)


def hand_over(function: Callable[..., Any], takers: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    types = tuple(map(type, takers))
    for taker in takers:
        if (result := taker.__torch_function__(as_shown(function), types, args, kwargs)) is not NotImplemented:
            return result
    raise TypeError(f"no implementation found for '{function.__name__}' on types with __torch_function__: {types}")


def intercept(public: Callable[..., Any], run: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    arguments = (*args, *kwargs.values())
    takers = None if _PASSIVE.issuperset(map(type, arguments)) else overriders(arguments)
    return hand_over(public, takers, args, kwargs) if takers else run(*args, **kwargs)
