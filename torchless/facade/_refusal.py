"""Names that libraries import or test with `isinstance`, for features that torchless lacks."""

from collections.abc import Callable
from typing import Any, NoReturn

from torchless.errors import UnsupportedError


class _Refusing(type):
    """The type of a class that has no instances and no members."""

    _advice: str

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(f"{cls.__module__}.{cls.__name__} is not supported: {cls._advice}")

    def __getattr__(cls, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(f"type object {cls.__name__!r} has no attribute {name!r}")
        raise UnsupportedError(f"{cls.__module__}.{cls.__name__}.{name} is not supported: {cls._advice}")


def refusing(module: str, name: str, advice: str) -> type:
    """A stand-in for a class or a function that raises `UnsupportedError`, with `advice`, when it is used."""
    return _Refusing(name, (), {"__module__": module, "_advice": advice})


def is_refusing(value: object) -> bool:
    return isinstance(value, _Refusing)


def missing_op(module: str) -> Callable[[str], Any]:
    """A module-level `__getattr__` for a module of ops, whose error says what can be done."""

    def __getattr__(name: str) -> Any:
        advice = "" if name.startswith("_") else ". If it is an op of PyTorch's, torchless.register_op can add it"
        raise AttributeError(f"module {module!r} has no attribute {name!r}{advice}")

    return __getattr__
