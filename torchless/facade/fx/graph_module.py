"""A module whose forward pass is a graph."""

from __future__ import annotations

import copy
import linecache
from operator import attrgetter
from typing import Any, Self

from torch import Tensor
from torch.fx._symbolic_wrapping import keep_as_leaves
from torch.fx.graph import Graph
from torch.nn import Module, Parameter

_USER_PRESERVED_ATTRIBUTES_KEY = "_user_preserved_attributes"


class _CodeOnlyModule(Module):
    """The members of a module, without its class."""

    def __init__(self, body: dict[str, Any]) -> None:
        self.__dict__ = body


def _parent_for(module: Module, path: str) -> tuple[Module, str]:
    *parents, name = path.split(".")
    for parent in parents:
        if getattr(module, parent, None) is None:
            module.add_module(parent, Module())
        module = getattr(module, parent)
    return module, name


def _assign_attr(from_obj: Any, to_module: Module, target: str) -> None:
    owner, name = _parent_for(to_module, target)
    if isinstance(from_obj, Tensor) and not isinstance(from_obj, Parameter):
        owner.register_buffer(name, from_obj)
    else:
        setattr(owner, name, from_obj)


def _copy_attr(from_module: Module, to_module: Module, target: str) -> None:
    value = attrgetter(target)(from_module)
    owner, name = _parent_for(to_module, target)
    if getattr(owner, name, None) is not value:  # it may have come with a parent that is shared whole
        _assign_attr(value, to_module, target)


def _rebuild(cls: type[GraphModule], class_name: str) -> GraphModule:
    module = cls.__new__(cls)
    type(module).__name__ = class_name
    return module


class GraphModule(Module):
    """Shares the layers and tensors of `root` that the graph names. Edits to the graph apply after `recompile`."""

    _public_class: type[GraphModule]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """Each has a class of its own, which holds its `forward` and its name."""
        cls = vars(cls).get("_public_class", cls)
        own: Any = type(cls.__name__, (cls,), {"_public_class": cls, "__module__": cls.__module__})
        own.__qualname__ = "GraphModule.__new__.<locals>.GraphModuleImpl"  # by which programs recognise such a class
        return object.__new__(own)

    def __init__(self, root: Module | dict[str, Any], graph: Graph, class_name: str = "GraphModule") -> None:
        super().__init__()
        type(self).__name__ = class_name
        targets = [node.target for node in graph.nodes if node.op in ("get_attr", "call_module")]
        if isinstance(root, Module):
            self.training = root.training
            for target in targets:
                _copy_attr(root, self, target)
        else:
            for target in sorted(targets, key=lambda path: path.count(".")):
                if target not in root:
                    raise RuntimeError(f"the graph refers to {target}, which is not in the dictionary")
                _assign_attr(root[target], self, target)
        self.graph = graph
        self.meta: dict[str, Any] = {}

    @property
    def graph(self) -> Graph:
        return self._graph

    @graph.setter
    def graph(self, graph: Graph) -> None:
        self._graph, graph.owning_module = graph, self
        self.recompile()

    @property
    def code(self) -> str:
        return self._code

    def recompile(self) -> Any:
        generated = self._graph.python_code("self")
        self._code, scope = generated.src, dict(generated.globals)
        file = f"<fx graph {hash(self._code) % 2**32:08x}>"
        linecache.cache[file] = len(self._code), None, self._code.splitlines(True), file  # for tracebacks
        exec(compile(self._code, file, "exec"), scope)
        type(self).forward = scope["forward"]
        keep_as_leaves(scope, [node.target for node in self._graph.nodes if node.meta.get("is_wrapped")])
        return generated

    def add_submodule(self, target: str, m: Module) -> bool:
        try:
            owner, name = _parent_for(self, target)
            owner.add_module(name, m)
        except AttributeError:  # a part of the path is no module
            return False
        return True

    def delete_submodule(self, target: str) -> bool:
        try:
            self.get_submodule(target)
        except AttributeError:
            return False
        parent, _, name = target.rpartition(".")
        delattr(self.get_submodule(parent), name)
        return True

    def delete_all_unused_submodules(self) -> None:
        used = [f"{node.target}." for node in self.graph.nodes if node.op in ("get_attr", "call_module")]
        for path, _ in list(self.named_modules())[1:]:
            if not any(each.startswith(f"{path}.") or f"{path}.".startswith(each) for each in used):
                self.delete_submodule(path)

    def print_readable(self, print_output: bool = True) -> str:
        text = f"class {type(self).__name__}(torch.nn.Module):\n    " + self._code.replace("\n", "\n    ").rstrip()
        if print_output:
            print(text)
        return text

    def __str__(self) -> str:
        return f"{self!r}\n\n{self._code}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _rebuild, (self._public_class, type(self).__name__), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.recompile()

    def __copy__(self) -> GraphModule:
        return GraphModule(self, copy.deepcopy(self.graph), type(self).__name__)
