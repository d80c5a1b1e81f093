"""`__torch_function__` for a program's own functions, and modes that see every op."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any, Self

from torchless.core.forms import registry, torch_function
from torchless.core.tensor import Tensor


def is_tensor_like(inp: object) -> bool:
    return hasattr(type(inp), "__torch_function__")


def has_torch_function(relevant_args: Iterable[Any]) -> bool:
    return bool(torch_function.overriders(relevant_args))


def has_torch_function_variadic(*relevant_args: Any) -> bool:
    return has_torch_function(relevant_args)


has_torch_function_unary = has_torch_function_variadic


def handle_torch_function(
    public_api: Callable[..., Any], relevant_args: Iterable[Any], *args: Any, **kwargs: Any
) -> Any:
    return torch_function.hand_over(public_api, torch_function.overriders(relevant_args), args, kwargs)


def wrap_torch_function(dispatcher: Callable[..., Iterable[Any]]) -> Callable[..., Any]:
    """A decorator that lets the arguments which `dispatcher` picks override the function."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def overridable(*args: Any, **kwargs: Any) -> Any:
            takers = torch_function.overriders(dispatcher(*args, **kwargs))
            return torch_function.hand_over(overridable, takers, args, kwargs) if takers else function(*args, **kwargs)

        return overridable

    return decorate


def resolve_name(f: Callable[..., Any]) -> str | None:
    name = getattr(f, "op_name", None)
    return name and f"torch.{name.removeprefix('torch.')}"


def is_tensor_method_or_property(func: Callable[..., Any]) -> bool:
    return getattr(func, "op_name", "").startswith("Tensor.") or func.__name__ == "__get__"


class TorchFunctionMode:
    """Inside `with mode:`, this thread's ops go to the mode's `__torch_function__`."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise NotImplementedError

    def __enter__(self) -> Self:
        def intercept(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            result = NotImplemented
            if torch_function.state.modes:
                types = tuple(map(type, torch_function.overriders((*args, *kwargs.values()))))
                result = self.__torch_function__(torch_function.as_shown(func), types, args, kwargs)
            return func(*args, **kwargs) if result is NotImplemented else result

        scope = contextlib.ExitStack()
        scope.enter_context(registry.intercepting(intercept))
        vars(self).setdefault("_scopes", []).append(scope)  # subclasses need not call our __init__
        return self

    def __exit__(self, *exception: object) -> None:
        vars(self)["_scopes"].pop().close()


class BaseTorchFunctionMode(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


def get_default_nowrap_functions() -> set[Callable[..., Any]]:
    """Reads of a tensor's fields, whose results a subclass's `__torch_function__` leaves as they are."""
    return {getattr(Tensor, name).__get__ for name in ("_base", "grad", "_grad")}
