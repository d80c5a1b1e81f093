"""Names that libraries import or test with `isinstance`, for features that torchless lacks."""

from types import GenericAlias
from typing import Any, NoReturn

from torchless.errors import UnsupportedError


def refusal(name: str, advice: str) -> UnsupportedError:
    return UnsupportedError(f"{name} is not supported by torchless: {advice}")


def refusing(module: str, name: str, advice: str, /, **members: Any) -> type:
    """A stand-in for a class or a function that raises `UnsupportedError`, with `advice`, when it is used.

    Its type is `type`, so that it can be a base beside any other.
    """

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise refusal(f"{module}.{name}", advice)

    body = {"__module__": module, "__doc__": str(refusal(name, advice)), "_refuses": True}
    body |= {"__new__": refuse, "__init__": refuse, "__class_getitem__": classmethod(GenericAlias)}
    return type(name, (), body | {"__init_subclass__": lambda cls, **options: None} | members)


def is_refusing(value: object) -> bool:
    return any("_refuses" in getattr(owner, "__dict__", ()) for owner in (value, type(value)))
