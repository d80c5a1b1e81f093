"""Nodes in the order in which they run."""

from __future__ import annotations

import builtins
import contextlib
import copy
import keyword
import re
from collections.abc import Callable, Iterator
from typing import Any

from torch.fx._source import PythonCode, generate
from torch.fx.node import Node, map_aggregate, map_arg

_OPS = ("placeholder", "get_attr", "call_function", "call_method", "call_module", "output")
_RESERVED = {*keyword.kwlist, *vars(builtins), "self", "torch", "device", "inf", "nan"}


class _NodeList:
    def __init__(self, root: Node) -> None:
        self._root = root

    def _walk(self, direction: str) -> Iterator[Node]:
        node = self._root
        while (node := getattr(node, direction)) is not self._root:
            if not node._erased:
                yield node

    def __iter__(self) -> Iterator[Node]:
        return self._walk("next")

    def __reversed__(self) -> Iterator[Node]:
        return self._walk("prev")

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]


class Graph:
    def __init__(self, owning_module: Any = None, tracer_cls: type | None = None) -> None:
        self.owning_module, self._tracer_cls = owning_module, tracer_cls
        self._root = Node(self, "", "root", "", (), {})
        self._insert: Callable[[Node], None] = self._root.prepend
        self._names: set[str] = set()
        self._numbers: dict[str, int] = {}  # the last that each stem was given

    @property
    def nodes(self) -> _NodeList:
        return _NodeList(self._root)

    def find_nodes(self, *, op: str, target: Any = None) -> list[Node]:
        return [node for node in self.nodes if node.op == op and target in (None, node.target)]

    def output_node(self) -> Node:
        return self.find_nodes(op="output")[-1]

    def create_node(
        self, op: str, target: Any, args: Any = None, kwargs: Any = None, name: str | None = None, type_expr: Any = None
    ) -> Node:
        if op not in _OPS:
            raise AssertionError(f"a node's op is one of {_OPS}, not {op!r}")
        self._insert(
            node := Node(
                self, self._unused_name(name or _stem(target)), op, target, args or (), kwargs or {}, type_expr
            )
        )
        return node

    def call_function(
        self, the_function: Any, args: Any = None, kwargs: Any = None, type_expr: Any = None, name: str | None = None
    ) -> Node:
        return self.create_node("call_function", the_function, args, kwargs, name, type_expr)

    def call_method(self, method_name: str, args: Any = None, kwargs: Any = None, type_expr: Any = None) -> Node:
        return self.create_node("call_method", method_name, args, kwargs, type_expr=type_expr)

    def call_module(self, module_name: str, args: Any = None, kwargs: Any = None, type_expr: Any = None) -> Node:
        return self.create_node("call_module", module_name, args, kwargs, type_expr=type_expr)

    def get_attr(self, qualified_name: str, type_expr: Any = None) -> Node:
        return self.create_node("get_attr", qualified_name, type_expr=type_expr)

    def placeholder(self, name: str, type_expr: Any = None, default_value: Any = ...) -> Node:
        return self.create_node(
            "placeholder", name, () if default_value is ... else (default_value,), type_expr=type_expr
        )

    def output(self, result: Any, type_expr: Any = None) -> Node:
        return self.create_node("output", "output", (result,), type_expr=type_expr)

    def _unused_name(self, wanted: str) -> str:
        """Feature extraction picks nodes by name, so they are numbered as in PyTorch."""
        name = re.sub(r"[^0-9a-zA-Z_]+|^(?=\d)", "_", wanted) or "_unnamed"
        numbered = re.fullmatch(r"(.+)_(\d+)", name)
        stem = numbered[1] if numbered else name
        number = int(numbered[2]) if numbered and name not in self._names else self._numbers.get(name, 0)
        while name in self._names or name in _RESERVED:
            name = f"{stem}_{(number := number + 1)}"
        self._names.add(name)
        self._numbers[stem] = number
        return name

    def _insert_by(self, insert: Callable[[Node], None]) -> contextlib.ExitStack:
        """Takes effect at once, and is undone if the result is used in a `with`."""
        undo = contextlib.ExitStack()
        undo.callback(setattr, self, "_insert", self._insert)
        self._insert = insert
        return undo

    def inserting_before(self, n: Node | None = None) -> contextlib.ExitStack:
        return self._insert_by(self._root.append if n is None else n.prepend)

    def inserting_after(self, n: Node | None = None) -> contextlib.ExitStack:
        return self._insert_by(self._root.prepend if n is None else n.append)

    def erase_node(self, to_erase: Node) -> None:
        if users := list(to_erase.users):
            raise RuntimeError(f"Tried to erase Node {to_erase} but it still had users in the graph: {users}")
        if to_erase.graph is not self:
            raise RuntimeError(f"{to_erase} belongs to another graph")
        if not to_erase._erased:
            to_erase._unlink()
            to_erase._erased = True
            to_erase._take(*map_arg((to_erase.args, to_erase.kwargs), lambda _: None))

    def node_copy(self, node: Node, arg_transform: Callable[[Node], Any] = lambda node: node) -> Node:
        args, kwargs = map_arg((node.args, node.kwargs), arg_transform)
        made = self.create_node(node.op, node.target, args, kwargs, node.name, node.type)
        made.meta = copy.copy(node.meta)
        return made

    def graph_copy(self, g: Graph, val_map: dict[Node, Any], return_output_node: bool = False) -> Any:
        """Copy the nodes that are not yet in `val_map`, up to the output, and return what stands for its value."""
        for node in g.nodes:
            if node.op == "output":
                result = map_arg(node.args[0], val_map.__getitem__)
                return (result, node) if return_output_node else result
            if node not in val_map:
                val_map[node] = self.node_copy(node, val_map.__getitem__)
        return None

    def eliminate_dead_code(self, is_impure_node: Callable[[Node], bool] | None = None) -> bool:
        self.lint()
        count = len(self.nodes)
        for node in reversed(self.nodes):
            if not node.users and not (is_impure_node or Node.is_impure)(node):
                self.erase_node(node)
        return len(self.nodes) < count

    def lint(self) -> None:
        defined: set[Node] = set()
        for node in self.nodes:
            if early := [used for used in node.all_input_nodes if used not in defined]:
                raise RuntimeError(f"Argument '{early[0]}' of Node '{node}' was used before it has been defined")
            defined.add(node)
            if self.owning_module is not None and node.op in ("get_attr", "call_module"):
                owner = self.owning_module
                for part in node.target.split("."):
                    if (owner := getattr(owner, part, None)) is None:
                        raise RuntimeError(f"Node '{node}' refers to {node.target}, which its module does not have")

    def python_code(self, root_module: str) -> PythonCode:
        return generate(list(self.nodes), root_module, self._names)

    def __str__(self) -> str:
        return "\n    ".join(["graph():", *(node.format_node() for node in self.nodes)])

    def print_tabular(self) -> None:
        rows = [("opcode", "name", "target", "args", "kwargs")]
        rows += [(n.op, n.name, str(n.target), str(n.args), str(n.kwargs)) for n in self.nodes]
        widths = [max(map(len, column)) for column in zip(*rows)]
        for row in (rows[0], ["-" * width for width in widths], *rows[1:]):
            print("  ".join(map(str.ljust, row, widths)).rstrip())

    def __getstate__(self) -> dict[str, Any]:
        """As a flat list, since following the nodes' links would overflow the stack."""
        steps = [
            (node.name, node.op, node.target, map_arg((node.args, node.kwargs), lambda n: _Link(n.name)), node.meta)
            for node in self.nodes
        ]
        return {"steps": steps, "owning_module": self.owning_module}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Graph.__init__(self, state["owning_module"])
        made: dict[str, Node] = {}
        for name, op, target, arguments, meta in state["steps"]:
            args, kwargs = map_aggregate(arguments, lambda each: made[each] if isinstance(each, _Link) else each)
            made[name] = self.create_node(op, target, args, kwargs, name)
            made[name].meta = meta

    def __deepcopy__(self, memo: dict[Any, Any]) -> Graph:
        memo[id(self)] = result = Graph(tracer_cls=self._tracer_cls)
        copies: dict[Node, Node] = {}
        for node in self.nodes:
            copies[node] = memo[id(node)] = result.node_copy(node, copies.__getitem__)
        result.owning_module = memo.get(id(self.owning_module))
        return result


class _Link(str):
    """A node's name, in a pickled graph."""


def _stem(target: Any) -> str:
    name = target if isinstance(target, str) else getattr(target, "__name__", type(target).__name__)
    name = name[2:-2] if name.startswith("__") and name.endswith("__") else name
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
