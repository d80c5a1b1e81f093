"""Copies a part of the autograd graph, with other storages in its saved tensors and other edges at its ends."""

import functools
import gc
import types
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torchless.capture.guards.object_kinds import home_of, is_constant, is_library, is_trusted_module
from torchless.capture.reports import Declined, Reason
from torchless.core.autograd import graph
from torchless.core.autograd.graph import Saved
from torchless.core.autograd.nodes import Edge, Leaf, Node, Place
from torchless.core.forms import torch_function
from torchless.core.random.generator import Generator
from torchless.core.tensor import Tensor, wrap
from torchless.core.tensor.storage import Storage

_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type(functools.cache(len)))
_OPAQUE = (*_CODE, Generator)  # a generator outlives the call, with the tensor that holds its state
_SEARCH_DEPTH = 4
_CHECKPOINTS = "torch.utils.checkpoint"
_UNDER_WAY: Any = object()


class Substitute(NamedTuple):
    storage: Storage
    version: int = 0  # which its saved tensors expect
    shift: int = 0  # how far into the original it begins, in bytes


def _refuse(text: str) -> Declined:
    raise Declined(Reason(text))


class GraphCopy:
    """Raises `Declined` for a graph that holds a program's own code, which no guard covers during backward."""

    def __init__(
        self,
        ends: Mapping[Place, Place],
        substitute: Callable[[Storage], Substitute],
        since: float = -1,
        source: Callable[[Any], Any] = lambda source: None,
        call: Callable[[Any], Any] = lambda call: call,
    ) -> None:
        """Each edge must lead to one of `ends`, or to a node whose sequence number is above `since`.

        `source` gives a copy's `Saved.source` for the original's, and `call` the same for what a checkpoint is to run
        again: the function, with those of its arguments that are not saved tensors.
        """
        self._source, self._call = source, call
        self.classes: dict[type, None] = {}  # of the objects that checkpoints keep
        self.nodes: dict[Node, Node] = {}  # the copies. One that is put here beforehand becomes the copy
        self.reached: dict[Place, None] = {}
        self._ends, self._substitute, self._since = ends, substitute, since
        self._unfilled: list[Node] = []
        self._copies: dict[int, Any] = {}
        self._circular: set[int] = set()

    def of(self, roots: list[Node]) -> list[Node]:
        self._unfilled += self.nodes
        copies = list(map(self._node, roots))
        while self._unfilled:
            node = self._unfilled.pop()
            self.nodes[node].__class__ = type(node)
            vars(self.nodes[node]).update({name: self._copy(value) for name, value in vars(node).items()})
        return copies

    def _node(self, node: Node) -> Node:
        if node not in self.nodes:
            if isinstance(node, Leaf) or node.sequence <= self._since:
                _refuse("takes a gradient by a tensor that is new, or that no guard covers")
            if node.watchers is not None or not is_trusted_module(home_of(type(node))):
                _refuse(f"records a step with a hook, or with a backward of its own: {node.label}")
            self.nodes[node] = object.__new__(type(node.shown()))
            self._unfilled.append(node)
        return self.nodes[node]

    def _edge(self, edge: Edge) -> Edge:
        if (end := self._ends.get(edge.place)) is None:
            return Edge(self._node(edge.node), edge.output, edge.layout)
        self.reached[edge.place] = None
        return Edge(*end, edge.layout)

    def _copy(self, value: Any) -> Any:
        """The value itself, if nothing in it belongs to one call."""
        if value is None or is_constant(value):
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = _UNDER_WAY
            self._copies[id(value)] = copy = self._new(value)
            if copy is not value and id(value) in self._circular:
                _refuse("records a step whose state refers to itself")
        elif self._copies[id(value)] is _UNDER_WAY:
            self._circular.add(id(value))
            return value
        return self._copies[id(value)]

    def _new(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, Edge):
            return self._edge(value)
        if kind is Saved:
            return self._saved(value)
        if kind.__module__ == _CHECKPOINTS:
            return self._part_of_checkpoint(value)
        if kind is weakref.ref and type(value()).__module__ == _CHECKPOINTS:
            return kind(self._copy(value()))
        if kind is types.FunctionType:
            return self._function(value)
        if kind is types.CellType:
            held = gc.get_referents(value)
            return types.CellType(*copies) if (copies := self._changed(held)) else value
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, tuple):
            return tuple.__new__(kind, copies) if (copies := self._changed(value)) else value
        if kind in (list, set):
            return kind(map(self._copy, value))
        if kind is dict:
            return dict(zip(map(self._copy, value), map(self._copy, value.values())))
        if kind is types.MethodType:
            return kind(*copies) if (copies := self._changed((value.__func__, value.__self__))) else value
        if kind is functools.partial:
            copies = self._changed((value.func, value.args, *value.keywords.values()))
            return kind(copies[0], *copies[1], **dict(zip(value.keywords, copies[2:]))) if copies else value
        if not isinstance(value, _OPAQUE) and (not _is_ours(home_of(kind)) or _holds_tensors(value)):
            _refuse(f"records a step that keeps a {kind.__name__} for backward")
        return value

    def _part_of_checkpoint(self, value: Any) -> Any:
        self.classes[type(value)] = None
        copy = object.__new__(type(value))
        for name, part in vars(value).items():
            setattr(copy, name, self._call(part) if name == "_call" else self._copy(part))
        return copy

    def _changed(self, parts: Any) -> list[Any] | None:
        copies = list(map(self._copy, parts))
        return copies if any(copy is not part for copy, part in zip(copies, parts)) else None

    def _function(self, function: types.FunctionType) -> types.FunctionType:
        if (home := str(function.__globals__.get("__name__"))) != _CHECKPOINTS and not _is_ours(home):
            _refuse(f"records a step whose backward calls {function.__qualname__}")
        keywords = function.__kwdefaults__ or {}
        if not (copies := self._changed((function.__defaults__, function.__closure__, *keywords.values()))):
            return function
        copy = types.FunctionType(function.__code__, function.__globals__, function.__name__, *copies[:2])
        copy.__kwdefaults__ = dict(zip(keywords, copies[2:]))
        return copy

    def _tensor(self, tensor: Tensor) -> Tensor:
        if torch_function.overrides(type(tensor)) or type(tensor._storage) is not Storage:
            _refuse(f"saves a {type(tensor).__name__} for backward that has no plain memory")
        storage, _, shift = self._substitute(tensor._storage)
        copy = wrap(storage, tensor._layout, tensor._offset - shift // tensor._layout.dtype.itemsize)
        if (edge := graph.edge_to(tensor)) is not None:
            graph.set_history(copy, *self._edge(edge).place)
        return copy

    def _saved(self, saved: Saved) -> Saved:
        is_packed = saved.restore is not None
        if is_packed and type(getattr(saved.restore, "__self__", None)).__module__ != _CHECKPOINTS:
            _refuse("sets hooks for saved tensors")
        if not is_packed and saved.version != saved.values._storage.version:
            _refuse("overwrites a tensor that backward needs")
        copy = object.__new__(Saved)
        copy.values, copy.origin, copy.restore = map(self._copy, (saved.values, saved.origin, saved.restore))
        copy.source = None if saved.source is None else self._source(saved.source)
        copy.version = saved.version if is_packed else self._substitute(saved.values._storage).version
        return copy


def _is_ours(module: str) -> bool:
    return is_trusted_module(module) or is_library(module)


def _holds_tensors(value: Any) -> bool:
    level = [value]
    for _ in range(_SEARCH_DEPTH):
        if any(isinstance(each, (Tensor, Storage, Node)) for each in level):
            return True
        level = gc.get_referents(*(each for each in level if not isinstance(each, _OPAQUE) and not is_constant(each)))
    return False
