"""A module whose forward pass is a graph."""

import copy
import inspect
from operator import attrgetter
from typing import Any

from torch.fx.graph import Graph
from torch.fx.node import Node, map_arg
from torch.nn import Module


class GraphModule(Module):
    """Shares the layers and tensors of `root` that the graph names. Edits to the graph apply after `recompile`."""

    def __init__(self, root: Module, graph: Graph, class_name: str = "GraphModule") -> None:
        super().__init__()
        self.training, self.graph, self._class_name = root.training, graph, class_name
        for node in graph.nodes:
            if node.op in ("get_attr", "call_module"):
                self._share(root, node.target)
        self.recompile()

    def _get_name(self) -> str:
        return self._class_name

    def _share(self, source: Module, path: str) -> None:
        *parents, name = path.split(".")
        owner: Module = self
        for parent in parents:
            if not hasattr(owner, parent):
                owner.add_module(parent, Module())
            source, owner = getattr(source, parent), getattr(owner, parent)
        if name in source._buffers:
            owner.register_buffer(name, getattr(source, name), name not in source._non_persistent_buffers_set)
        else:
            setattr(owner, name, getattr(source, name))

    def recompile(self) -> None:
        self._steps = [(node, copy.copy(node)) for node in self.graph.nodes]
        self._last_users = {used: node for node in self.graph.nodes for used in node.all_input_nodes}
        self._signature = inspect.Signature(
            [
                inspect.Parameter(
                    node.target,
                    inspect.Parameter.POSITIONAL_OR_KEYWORD,
                    default=node.args[0] if node.args else inspect.Parameter.empty,
                )
                for node in self.graph.nodes
                if node.op == "placeholder"
            ]
        )

    def forward(self, *inputs: Any, **named_inputs: Any) -> Any:
        given = self._signature.bind(*inputs, **named_inputs)
        given.apply_defaults()
        values: dict[Node, Any] = {}
        for node, step in self._steps:
            args, kwargs = map_arg((step.args, step.kwargs), values.__getitem__)
            for used in step.all_input_nodes:
                if self._last_users[used] is node:
                    del values[used]
            match step.op:
                case "placeholder":
                    values[node] = given.arguments[step.target]
                case "get_attr":
                    values[node] = attrgetter(step.target)(self)
                case "call_function":
                    values[node] = step.target(*args, **kwargs)
                case "call_method":
                    values[node] = getattr(args[0], step.target)(*args[1:], **kwargs)
                case "call_module":
                    values[node] = self.get_submodule(step.target)(*args, **kwargs)
                case "output":
                    return args[0]
        return None
