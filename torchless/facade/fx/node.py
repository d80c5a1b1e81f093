"""One step of a graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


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
    def __init__(self, graph: Any, name: str, op: str, target: Any, args: Any, kwargs: Any) -> None:
        self.graph, self.name, self.op, self.target, self.args, self.kwargs = graph, name, op, target, args, kwargs
        self.meta: dict[str, Any] = {}

    def __repr__(self) -> str:
        return self.name

    @property
    def all_input_nodes(self) -> list[Node]:
        found: dict[Node, None] = {}
        map_arg((self.args, self.kwargs), found.setdefault)
        return list(found)

    @property
    def users(self) -> dict[Node, None]:
        return {node: None for node in self.graph.nodes if self in node.all_input_nodes}

    def replace_input_with(self, old_input: Node, new_input: Node) -> None:
        self.args, self.kwargs = map_arg((self.args, self.kwargs), lambda n: new_input if n is old_input else n)

    def replace_all_uses_with(
        self, replace_with: Node, delete_user_cb: Callable[[Node], bool] | None = None
    ) -> list[Node]:
        users = list(filter(delete_user_cb, self.users))
        for user in users:
            user.replace_input_with(self, replace_with)
        return users
