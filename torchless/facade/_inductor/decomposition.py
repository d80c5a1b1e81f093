"""A decomposition tells PyTorch's compiler what an operator computes. A recording sees that by itself."""

from collections.abc import Callable
from typing import Any

decompositions: dict[Any, Callable[..., Any]] = {}


def register_decomposition(ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        decompositions.update(dict.fromkeys(ops if isinstance(ops, list | tuple) else [ops], function))
        return function

    return register
