"""Nodes in the order in which they run."""

import contextlib
import functools
import re
from typing import Any

from torch.fx.node import Node

_OPS = ("placeholder", "get_attr", "call_function", "call_method", "call_module", "output")


class Graph:
    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._names = {"input", "abs", "max", "min", "pow", "round", "sum", "getattr", "len"}  # builtins get a number
        self._insertion: tuple[Node, int] | None = None  # a neighbour, and 1 for after it or 0 for before

    @property
    def nodes(self) -> list[Node]:
        """A copy, so that a loop over it may edit the graph."""
        return list(self._nodes)

    def create_node(
        self, op: str, target: Any, args: Any = None, kwargs: Any = None, name: str | None = None, type_expr: Any = None
    ) -> Node:
        if op not in _OPS:
            raise AssertionError(f"a node's op is one of {_OPS}, not {op!r}")
        node = Node(self, self._unused_name(name or target), op, target, args or (), kwargs or {})
        at = self._nodes.index(self._insertion[0]) + self._insertion[1] if self._insertion else len(self._nodes)
        self._nodes.insert(at, node)
        return node

    call_function = functools.partialmethod(create_node, "call_function")
    call_method = functools.partialmethod(create_node, "call_method")
    call_module = functools.partialmethod(create_node, "call_module")
    get_attr = functools.partialmethod(create_node, "get_attr")
    placeholder = functools.partialmethod(create_node, "placeholder")

    def output(self, result: Any) -> Node:
        return self.create_node("output", "output", (result,))

    def _unused_name(self, target: Any) -> str:
        base = re.sub(r"\W|^(?=\d)", "_", target if isinstance(target, str) else target.__name__.strip("_"))
        name, number = base, 0
        while name in self._names:
            name = f"{base}_{(number := number + 1)}"
        self._names.add(name)
        return name

    def _insert_at(self, neighbour: Node, side: int) -> contextlib.ExitStack:
        """Takes effect at once, and is undone if the result is used in a `with`."""
        undo = contextlib.ExitStack()
        undo.callback(setattr, self, "_insertion", self._insertion)
        self._insertion = neighbour, side
        return undo

    def inserting_before(self, n: Node) -> contextlib.ExitStack:
        return self._insert_at(n, 0)

    def inserting_after(self, n: Node) -> contextlib.ExitStack:
        return self._insert_at(n, 1)

    def erase_node(self, to_erase: Node) -> None:
        if users := list(to_erase.users):
            raise RuntimeError(f"Tried to erase Node {to_erase} but it still had users in the graph: {users}")
        self._nodes.remove(to_erase)

    def lint(self) -> None:
        defined: set[Node] = set()
        for node in self._nodes:
            if early := [used for used in node.all_input_nodes if used not in defined]:
                raise RuntimeError(f"Argument '{early[0]}' of Node '{node}' was used before it has been defined")
            defined.add(node)
