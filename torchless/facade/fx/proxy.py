"""The stand-in for a value while a module is traced. Whatever is done to it becomes a node."""

from __future__ import annotations

import dis
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from torch.fx.node import Node


class TraceError(ValueError):
    """The program needs a value that exists only when it runs."""


class Proxy:
    def __init__(self, node: Node, tracer: Any) -> None:
        self.node, self.tracer = node, tracer

    def __repr__(self) -> str:
        return f"Proxy({self.node.name})"

    def __getattr__(self, name: str) -> Attribute:
        if name.startswith("_"):
            raise AttributeError(f"'Proxy' object has no attribute {name!r}")
        return Attribute(self, name)

    def __bool__(self) -> NoReturn:
        raise TraceError("a traced value is not known yet, so control flow cannot depend on it")

    def __len__(self) -> NoReturn:
        raise RuntimeError("'len' is not supported in symbolic tracing: use size(0)")

    def __iter__(self) -> Iterator[Any]:
        """Only `a, b = proxy` says how many items there are."""
        caller = sys._getframe(1)
        instruction = next(each for each in dis.get_instructions(caller.f_code) if each.offset == caller.f_lasti)
        if instruction.opname != "UNPACK_SEQUENCE":
            raise TraceError("Proxy object cannot be iterated")
        return (
            self.tracer.create_proxy("call_function", operator.getitem, (self, at), {})
            for at in range(instruction.argval)
        )


class Attribute(Proxy):
    """Becomes a method call if it is called, and a `getattr` if it is used as a value."""

    def __init__(self, root: Proxy, attr: str) -> None:
        self.root, self.attr, self.tracer = root, attr, root.tracer

    @functools.cached_property
    def node(self) -> Node:  # type: ignore[override]
        return self.tracer.create_proxy("call_function", getattr, (self.root, self.attr), {}).node

    def __call__(self, *args: Any, **kwargs: Any) -> Proxy:
        return self.tracer.create_proxy("call_method", self.attr, (self.root, *args), kwargs)


def _operator(name: str, order: int = 1) -> Callable[..., Proxy]:
    function = getattr(operator, f"__{name}__")
    return lambda *operands: operands[0].tracer.create_proxy("call_function", function, operands[::order], {})


for _name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split():
    setattr(Proxy, f"__{_name}__", _operator(_name))
    setattr(Proxy, f"__r{_name}__", _operator(_name, order=-1))
for _name in "eq ne lt le gt ge neg pos abs invert getitem".split():
    setattr(Proxy, f"__{_name}__", _operator(_name))
