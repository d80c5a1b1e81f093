"""One step of a graph."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

Target: TypeAlias = Callable[..., Any] | str
Argument: TypeAlias = Any
_side_effectful_functions: set[Any] = {operator.setitem}
_IMPURE = ("torch._assert", "torch.rand", "torch.normal", "torch.bernoulli", "torch.multinomial", "torch.poisson")


def has_side_effect(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Keep calls of this function where dead code is removed."""
    _side_effectful_functions.add(fn)
    return fn


def map_aggregate(a: Any, fn: Callable[[Any], Any]) -> Any:
    """Apply `fn` to everything inside tuples, lists, dictionaries and slices."""
    if isinstance(a, tuple | list):
        items = [map_aggregate(item, fn) for item in a]
        return type(a)(*items) if hasattr(a, "_fields") else tuple(items) if isinstance(a, tuple) else items
    if isinstance(a, dict):
        return {key: map_aggregate(item, fn) for key, item in a.items()}
    if isinstance(a, slice):
        return slice(*map_aggregate((a.start, a.stop, a.step), fn))
    return fn(a)


def map_arg(a: Any, fn: Callable[[Node], Any]) -> Any:
    return map_aggregate(a, lambda item: fn(item) if isinstance(item, Node) else item)


class Node:
    """Nodes form a ring through their graph's root, so that a loop over them may insert and erase."""

    def __init__(
        self, graph: Any, name: str, op: str, target: Any, args: Any, kwargs: Any, return_type: Any = None
    ) -> None:
        self.graph, self.name, self.op, self.target, self.type = graph, name, op, target, return_type
        self.users: dict[Node, None] = {}
        self.meta: dict[str, Any] = {}
        self.prev = self.next = self
        self._erased = False
        self._input_nodes: dict[Node, None] = {}
        self._take(args, kwargs)

    def __repr__(self) -> str:
        return self.name

    def _take(self, args: Any, kwargs: Any) -> None:
        for used in self._input_nodes:
            del used.users[self]
        self._input_nodes = {}
        self._args, self._kwargs = map_arg(
            (tuple(args), kwargs), lambda used: self._input_nodes.setdefault(used) or used
        )
        for used in self._input_nodes:
            used.users[self] = None

    @property
    def args(self) -> Any:
        return self._args

    @args.setter
    def args(self, values: Any) -> None:
        self._take(values, self._kwargs)

    @property
    def kwargs(self) -> Any:
        """Read-only, since a change in place would not reach the inputs' `users`."""
        return _Frozen(self._kwargs)

    @kwargs.setter
    def kwargs(self, values: Any) -> None:
        self._take(self._args, values)

    @property
    def all_input_nodes(self) -> list[Node]:
        return list(self._input_nodes)

    def update_arg(self, idx: int, arg: Any) -> None:
        (values := list(self._args))[idx] = arg
        self.args = values

    def insert_arg(self, idx: int, arg: Any) -> None:
        self.args = (*self._args[:idx], arg, *self._args[idx:])

    def update_kwarg(self, key: str, arg: Any) -> None:
        self.kwargs = self._kwargs | {key: arg}

    def _unlink(self) -> None:
        self.prev.next, self.next.prev = self.next, self.prev

    def prepend(self, x: Node) -> None:
        """Move `x` to just before this node."""
        if x.graph is not self.graph:
            raise AssertionError(f"{x} belongs to another graph")
        if x is not self:
            x._unlink()
            x.prev, x.next = self.prev, self
            self.prev.next = self.prev = x

    def append(self, x: Node) -> None:
        self.next.prepend(x)

    def replace_input_with(self, old_input: Node, new_input: Node) -> None:
        self._take(*map_arg((self._args, self._kwargs), lambda n: new_input if n is old_input else n))

    def replace_all_uses_with(
        self, replace_with: Node, delete_user_cb: Callable[[Node], bool] | None = None, *, propagate_meta: bool = False
    ) -> list[Node]:
        if propagate_meta:
            replace_with.meta.update(self.meta)
        users = list(filter(delete_user_cb, self.users))
        for user in users:
            user.replace_input_with(self, replace_with)
        return users

    def is_impure(self) -> bool:
        if self.op == "call_module":
            return getattr(self.graph.owning_module.get_submodule(self.target), "_is_impure", False)
        if self.op != "call_function":
            return self.op in ("placeholder", "output")
        return self.target in _side_effectful_functions or target_name(self.target).startswith(_IMPURE)

    def format_node(self) -> str:
        start = f"%{self.name} : [num_users={len(self.users)}] = {self.op}[target={target_name(self.target)}]"
        if self.op == "output":
            return f"return {self._args[0]}"
        if self.op in ("placeholder", "get_attr"):
            return f"{start}(default={self._args[0]})" if self._args else start
        args, kwargs = map_arg((self._args, self._kwargs), lambda node: Text(f"%{node}"))
        named = ", ".join(f"{key}: {value}" for key, value in kwargs.items())
        return f"{start}(args = {args}, kwargs = {{{named}}})"


class Text(str):
    """Shows as it is inside a container."""

    __repr__ = str.__str__


class _Frozen(dict[str, Any]):
    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("a node's kwargs cannot be changed in place: assign new ones, or use update_kwarg")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


def target_name(target: Any) -> str:
    if isinstance(target, str):
        return target
    module = getattr(target, "__module__", None) or ""
    return f"{'operator' if module == '_operator' else module}.{getattr(target, '__name__', target)}"
