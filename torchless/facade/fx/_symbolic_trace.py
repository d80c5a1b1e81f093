"""Running a module on proxies, to find its graph."""

import builtins
import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.fx.graph import Graph
from torch.fx.graph_module import GraphModule
from torch.fx.node import map_aggregate
from torch.fx.proxy import Proxy
from torch.nn import Module, Parameter, Sequential
from torchless.core.forms import registry
from torchless.errors import UnsupportedError

_wrapped: dict[tuple[int, str], dict[str, Any]] = {}  # a module's globals, by their identity and a name in them


def wrap(fn_or_name: Any) -> Any:
    """Make each call of a function, by its name in the calling module, one node."""
    scope = sys._getframe(1).f_globals
    _wrapped[id(scope), fn_or_name if isinstance(fn_or_name, str) else fn_or_name.__name__] = scope
    return fn_or_name


class Tracer:
    def is_leaf_module(self, m: Module, module_qualified_name: str) -> bool:
        """A leaf is one node. The others are traced through."""
        return type(m).__module__.startswith("torch.nn.") and not isinstance(m, Sequential)

    def trace(self, root: Callable[..., Any], concrete_args: dict[str, Any] | None = None) -> Graph:
        self.root, function = (root, root.forward) if isinstance(root, Module) else (Module(), root)
        self.graph = Graph()
        members = (*self.root.named_modules(), *self.root.named_parameters(), *self.root.named_buffers())
        self._paths = {id(member): path for path, member in members}
        parameters = inspect.signature(function).parameters.values()
        if concrete_args or any(each.kind is not each.POSITIONAL_OR_KEYWORD for each in parameters):
            raise UnsupportedError(
                "torch.fx.symbolic_trace is not supported with concrete_args, *args, **kwargs or keyword-only "
                "parameters: trace a function that takes the inputs one by one."
            )
        inputs = [
            self.create_proxy("placeholder", each.name, () if each.default is each.empty else (each.default,), {})
            for each in parameters
        ]
        with self._watching_modules(), self._watching_functions(), registry.intercepting(self._call_op):
            result = function(*inputs)
        self.create_proxy("output", "output", (result,), {})
        return self.graph

    def create_proxy(self, kind: str, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Proxy:
        return Proxy(self.graph.create_node(kind, target, *map_aggregate((args, kwargs), self._argument)), self)

    def _argument(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value.node if isinstance(value, Proxy) else value
        if id(value) not in self._paths:
            names = (f"_tensor_constant{number}" for number in range(len(vars(self.root)) + 1))
            self._paths[id(value)] = name = next(name for name in names if name not in vars(self.root))
            vars(self.root)[name] = value
        return self.graph.get_attr(self._paths[id(value)])

    def _call_op(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operands: list[Any] = []
        map_aggregate((args, kwargs), operands.append)
        if any(isinstance(operand, Proxy) for operand in operands):
            return self.create_proxy("call_function", function, args, kwargs)
        return function(*args, **kwargs)

    @contextlib.contextmanager
    def _watching_functions(self) -> Iterator[None]:
        def traced(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            return self._call_op(function, args, kwargs)

        with contextlib.ExitStack() as undo:
            for (_, name), scope in _wrapped.items():
                if name in scope:
                    undo.callback(scope.update, {name: scope[name]})
                    scope[name] = functools.partial(traced, scope[name])
                elif hasattr(builtins, name):
                    undo.callback(scope.pop, name)
                    scope[name] = functools.partial(traced, getattr(builtins, name))
            yield

    @contextlib.contextmanager
    def _watching_modules(self) -> Iterator[None]:
        base: Any = Module
        call, find = base.__call__, base.__getattr__

        def traced_call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            if (path := self._paths.get(id(module))) is None:
                raise NameError(f"{type(module).__name__} is not installed as a submodule")
            if self.is_leaf_module(module, path):
                return self.create_proxy("call_module", path, args, kwargs)
            return call(module, *args, **kwargs)

        def traced_find(module: Module, name: str) -> Any:
            """What is computed from a parameter must be computed again when the parameter changes."""
            value = find(module, name)
            is_own = isinstance(value, Parameter) and id(value) in self._paths
            return Proxy(self._argument(value), self) if is_own else value

        base.__call__, base.__getattr__ = traced_call, traced_find
        try:
            yield
        finally:
            base.__call__, base.__getattr__ = call, find


def symbolic_trace(root: Callable[..., Any], concrete_args: dict[str, Any] | None = None) -> GraphModule:
    tracer = Tracer()
    graph = tracer.trace(root, concrete_args)
    return GraphModule(tracer.root, graph, getattr(root, "__name__", type(root).__name__))
