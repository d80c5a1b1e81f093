"""The stand-in for a value while a module is traced. Whatever is done to it becomes a node."""

from __future__ import annotations

import dataclasses
import dis
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch.fx.node import Node, map_aggregate
from torch.overrides import is_tensor_method_or_property


class TraceError(ValueError):
    """The program needs a value that exists only when it runs."""


class TracerBase:
    """Turns what is done to proxies into nodes. Subclasses override its steps."""

    graph: Any

    def create_node(
        self, kind: str, target: Any, args: Any, kwargs: Any, name: str | None = None, type_expr: Any = None
    ) -> Any:
        return self.graph.create_node(kind, target, args, kwargs, name, type_expr)

    def proxy(self, node: Node) -> Proxy:
        return Proxy(node, self)

    def create_proxy(
        self,
        kind: str,
        target: Any,
        args: Any,
        kwargs: Any,
        name: str | None = None,
        type_expr: Any = None,
        proxy_factory_fn: Any = None,
    ) -> Proxy:
        args, kwargs = map_aggregate((args, kwargs), self.create_arg)
        node = self.create_node(kind, target, args, kwargs, name, type_expr)
        return (proxy_factory_fn or self.proxy)(node)

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, tuple | list | dict | slice):
            return map_aggregate(a, self.create_arg)
        if dataclasses.is_dataclass(a) and not isinstance(a, type):
            fields = {field.name: self.create_arg(getattr(a, field.name)) for field in dataclasses.fields(a)}
            return self.create_node("call_function", type(a), (), fields)
        return a.node if isinstance(a, Proxy) else a

    def to_bool(self, obj: Proxy) -> bool:
        raise TraceError("a traced value is not known yet, so control flow cannot depend on it")

    def iter(self, obj: Proxy) -> Iterator[Any]:
        raise TraceError("Proxy object cannot be iterated")

    def keys(self, obj: Proxy) -> Any:
        return Attribute(obj, "keys")()


class GraphAppendingTracer(TracerBase):
    def __init__(self, graph: Any) -> None:
        self.graph = graph


def first_proxy(values: Any) -> Proxy | None:
    found: list[Any] = []
    map_aggregate(values, found.append)
    return next((value for value in found if isinstance(value, Proxy)), None)


class Proxy:
    def __init__(self, node: Node, tracer: Any = None) -> None:
        self.node, self.tracer = node, tracer or GraphAppendingTracer(node.graph)

    @classmethod
    def __torch_function__(cls, orig_method: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer = first_proxy((args, kwargs)).tracer  # type: ignore[union-attr]
        if is_tensor_method_or_property(orig_method):
            return tracer.create_proxy("call_method", orig_method.__name__, args, kwargs or {})
        if orig_method is torch.einsum and len(args) == 2 and isinstance(args[1], tuple | list):
            args = (args[0], *args[1])  # as in PyTorch's graphs, where opt_einsum_fx reads the operands
        return tracer.create_proxy("call_function", orig_method, args, kwargs or {})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.tracer.create_proxy("call_method", "__call__", (self, *args), kwargs)

    def keys(self) -> Any:
        return self.tracer.keys(self)

    def __repr__(self) -> str:
        return f"Proxy({self.node.name})"

    def __getattr__(self, name: str) -> Attribute:
        if name.startswith("_"):
            raise AttributeError(f"'Proxy' object has no attribute {name!r}")
        return Attribute(self, name)

    def __bool__(self) -> bool:
        return self.tracer.to_bool(self)

    def __len__(self) -> NoReturn:
        raise RuntimeError("'len' is not supported in symbolic tracing: use size(0), or torch.fx.wrap('len')")

    def __iter__(self) -> Iterator[Any]:
        """Only `a, b = proxy` says how many items there are."""
        caller = sys._getframe(1)
        instruction = next(each for each in dis.get_instructions(caller.f_code) if each.offset == caller.f_lasti)
        if instruction.opname != "UNPACK_SEQUENCE":
            return self.tracer.iter(self)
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


class ParameterProxy(Proxy):
    """Answers questions about its shape with numbers, which the graph then holds."""

    def __init__(self, proxy: Proxy, param: Any) -> None:
        super().__init__(proxy.node, proxy.tracer)
        self.param = param

    def __getattr__(self, name: str) -> Any:
        is_about_shape = name in ("shape", "size", "ndim", "dim", "numel", "nelement")
        return getattr(self.param, name) if is_about_shape else super().__getattr__(name)


def _operator(name: str, order: int = 1) -> Callable[..., Proxy]:
    function = getattr(operator, f"__{name}__")
    return lambda *operands: operands[0].tracer.create_proxy("call_function", function, operands[::order], {})


for _name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split():
    setattr(Proxy, f"__{_name}__", _operator(_name))
    setattr(Proxy, f"__r{_name}__", _operator(_name, order=-1))
for _name in "eq ne lt le gt ge neg pos abs invert getitem".split():
    setattr(Proxy, f"__{_name}__", _operator(_name))
