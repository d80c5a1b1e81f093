"""A graph as the source of a Python function."""

import keyword
import math
import operator
import re
import sys
from dataclasses import dataclass
from typing import Any

from torch.fx.node import Node, target_name

_SYMBOLS = "add + sub - mul * truediv / floordiv // mod % matmul @ and_ & or_ | xor ^ lshift << rshift >>".split()
_SYMBOLS += "eq == ne != lt < le <= gt > ge >=".split()
_FORMS = {getattr(operator, name): f"{{}} {symbol} {{}}" for name, symbol in zip(_SYMBOLS[::2], _SYMBOLS[1::2])}
_FORMS |= {operator.getitem: "{}[{}]", operator.neg: "-{}", operator.invert: "~{}"}


@dataclass
class PythonCode:
    src: str
    globals: dict[str, Any]


def _attribute(owner: str, name: str) -> str:
    return f"{owner}.{name}" if name.isidentifier() and not keyword.iskeyword(name) else f'getattr({owner}, "{name}")'


class _Writer:
    def __init__(self, root: str, taken: set[str]) -> None:
        self._root, self._taken = root, taken
        self.globals: dict[str, Any] = {}

    def _global(self, value: Any, wanted: str) -> str:
        name = re.sub(r"\W", "_", wanted)
        while name in self._taken or self.globals.setdefault(name, value) is not value:
            name += "_"
        return name

    def _function(self, function: Any) -> str:
        module, _, name = target_name(function).rpartition(".")
        if module.partition(".")[0] == "torch" and getattr(sys.modules.get(module), name, None) is function:
            return self._global(sys.modules["torch"], "torch") + f"{module}.{name}".removeprefix("torch")
        return self._global(function, f"{module}_{name}")

    def value(self, value: Any) -> str:
        kind = type(value)
        if kind in (Node, int, bool, str, type(None), type(...)) or (kind is float and math.isfinite(value)):
            return repr(value)
        if isinstance(value, dict):
            return "{" + ", ".join(f"{self.value(key)}: {self.value(item)}" for key, item in value.items()) + "}"
        if isinstance(value, slice):
            return f"slice({self._arguments((value.start, value.stop, value.step), {})})"
        if not isinstance(value, tuple | list):
            return self._global(value, f"constant_{kind.__name__}_{len(self.globals)}")
        items = self._arguments(value, {})
        if hasattr(value, "_fields"):
            return f"{self._function(kind)}({items})"
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"

    def _arguments(self, args: Any, kwargs: dict[str, Any]) -> str:
        return ", ".join([*map(self.value, args), *(f"{key} = {self.value(item)}" for key, item in kwargs.items())])

    def expression(self, node: Node) -> str:
        args, kwargs, target = node.args, node.kwargs, node.target
        if node.op == "call_method":
            return f"{_attribute(self.value(args[0]), target)}({self._arguments(args[1:], kwargs)})"
        if node.op == "call_function":
            if target is getattr and len(args) == 2 and isinstance(args[1], str):
                return _attribute(self.value(args[0]), args[1])
            if target in _FORMS:
                return _FORMS[target].format(*map(self.value, args))
            return f"{self._function(target)}({self._arguments(args, kwargs)})"
        member = self._root
        for part in target.split("."):
            member = _attribute(member, part)
        return member if node.op == "get_attr" else f"{member}({self._arguments(args, kwargs)})"


def generate(nodes: list[Node], root: str, names: set[str]) -> PythonCode:
    writer, parameters, lines = _Writer(root, names), [root], []
    last_users = {used: node for node in nodes for used in node.all_input_nodes}
    for node in nodes:
        if node.op == "placeholder":
            parameters.append(node.target + (f" = {writer.value(node.args[0])}" if node.args else ""))
            if (given := node.target.lstrip("*")) != node.name:
                lines.append(f"{node} = {given}")
        elif node.op == "output":
            lines.append(f"return {writer.value(node.args[0])}")
        else:
            # A value is dropped after its last use, so that its memory is free for the next.
            dead = [used for used in node.all_input_nodes if last_users[used] is node] + [node] * (not node.users)
            dropped = f";  {' = '.join(map(repr, dead))} = None" if dead else ""
            lines.append(f"{node} = {writer.expression(node)}{dropped}")
    body = "".join(f"    {line}\n" for line in lines or ["pass"])
    return PythonCode(f"def forward({', '.join(parameters)}):\n{body}", writer.globals)
