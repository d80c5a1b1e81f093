"""A schema from a function's annotations."""

import collections.abc
import inspect
import types
import typing
from collections.abc import Callable, Iterable
from typing import Any

import torch

_NAMES = {torch.Tensor: "Tensor", int: "SymInt", float: "float", bool: "bool", str: "str"}
_NAMES |= {torch.dtype: "ScalarType", torch.device: "Device"}


def _type_name(annotation: Any) -> str:
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        given = [member for member in members if member is not type(None)]
        name = _type_name(given[0]) if len(given) == 1 else "Scalar" if set(given) <= {int, float, bool} else "Any"
        return name + "?" * (len(given) < len(members))
    if origin in (list, collections.abc.Sequence) and members:
        return f"{_type_name(members[0])}[]"
    return _NAMES.get(annotation, "Any")


def _literal(value: Any) -> str:
    if isinstance(value, float):
        return repr(value).removesuffix("0") if repr(value).endswith(".0") else repr(value)
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    return (
        f'"{value}"'
        if isinstance(value, str | torch.device)
        else repr(list(value) if isinstance(value, tuple) else value)
    )


def infer_schema(
    prototype_function: Callable[..., Any],
    /,
    *,
    mutates_args: str | Iterable[str],
    op_name: str | None = None,
    tags: Any = (),
) -> str:
    """`tags` describe an operator, and add nothing to its schema."""
    signature, items = inspect.signature(prototype_function, eval_str=True), []
    if mutates_args != "unknown" and (unknown := set(mutates_args) - set(signature.parameters)):
        raise ValueError(f"mutates_args names {sorted(unknown)}, which are not among the function's parameters")
    for at, (name, parameter) in enumerate(signature.parameters.items()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise ValueError("An operator takes neither *args nor **kwargs")
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in items:
            items.append("*")
        kind = _type_name(parameter.annotation)
        if mutates_args == "unknown" or name in mutates_args:
            kind = kind.replace("Tensor", f"Tensor(a{at}!)")
        items.append(
            f"{kind} {name}" + ("" if parameter.default is parameter.empty else f"={_literal(parameter.default)}")
        )
    result = signature.return_annotation
    if result is None or typing.get_origin(result) is tuple:
        returns = f"({', '.join(map(_type_name, typing.get_args(result)))})"
    else:
        returns = _type_name(result)
    return f"{op_name or ''}({', '.join(items)}) -> {returns}"
