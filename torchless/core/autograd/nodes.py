"""The nodes of the backward graph, and what a tensor holds of it."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from torchless.core.autograd.handles import Hook, Hooks, RemovableHandle, add_hook
from torchless.core.tensor import Tensor
from torchless.core.tensor.layout import Layout

Place = tuple["Node", int]  # one output of a node

sequence_now = itertools.count().__next__
"""Gives a number above that of every node so far, and below that of every later one."""


class Edge:
    """Where a gradient goes: to one output of a node. It is first summed and cast to fit `layout`."""

    __slots__ = ("layout", "node", "output")

    def __init__(self, node: Node, output: int, layout: Layout) -> None:
        self.node, self.output, self.layout = node, output, layout

    @property
    def place(self) -> Place:
        return self.node, self.output


class Watchers:
    """The user's hooks on a node and on the tensors that it made, by output."""

    def __init__(self) -> None:
        self.before: Hooks = OrderedDict()
        self.after: Hooks = OrderedDict()
        self.tensor_hooks: defaultdict[int, Hooks] = defaultdict(OrderedDict)
        self.retaining: dict[int, weakref.ref[Tensor]] = {}


class Node:
    """One step of backward, served as `grad_fn`. Its edges lead to nodes that were made earlier."""

    takes_sparse = False  # gradients, as they are
    borrowed_outputs: frozenset[int] = frozenset()  # those that share an input's memory without being its view

    def __init__(self, name: str, edges: Sequence[Edge | None], outputs: int = 1) -> None:
        self.label, self.edges, self.outputs = name, edges, outputs
        self.sequence: float = sequence_now()
        self.watchers: Watchers | None = None

    def apply(self, gradients: list[Tensor | None]) -> Sequence[Any]:
        """A gradient or None for each edge, given one for each output."""
        raise NotImplementedError

    def leads_to(self, nodes: set[Node]) -> bool:
        for edge in self.edges:  # noqa: SIM110  (a generator takes three times as long)
            if edge is not None and edge.node in nodes:
                return True
        return False

    def release(self) -> None:
        """Drop what was saved for `apply`."""

    def unfold(self) -> None:
        """A node that stands for a replayed call's steps turns into the step that it is named after."""

    def expand(self) -> None:
        """A node that does the work of several of PyTorch's steps turns into the last, and makes the others."""

    def shown(self) -> Node:
        """Itself, made fit for a program to look at."""
        return self

    def name(self) -> str:
        return self.label

    def __repr__(self) -> str:
        return f"<{self.label} object at {id(self):#x}>"

    @property
    def next_functions(self) -> tuple[tuple[Node | None, int], ...]:
        self.expand()
        return tuple((None, 0) if edge is None else (edge.node.shown(), edge.output) for edge in self.edges)

    @functools.cached_property
    def metadata(self) -> dict[Any, Any]:
        return {}

    def watched(self) -> Watchers:
        if self.watchers is None:
            self.watchers = Watchers()
        return self.watchers

    def register_prehook(self, hook: Hook) -> RemovableHandle:
        return add_hook(self.watched().before, hook)

    def register_hook(self, hook: Hook) -> RemovableHandle:
        watchers = self.watched()
        self.expand()
        return add_hook(watchers.after, hook)


class Leaf(Node):
    label, edges, outputs = "torch::autograd::AccumulateGrad", (), 1

    def __init__(self, variable: Tensor) -> None:
        self.variable, self.sequence, self.watchers = variable, sequence_now(), None
        self.was_reached = False  # by a backward pass


class History(Edge):
    """Of a tensor that requires a gradient. It also serves as the edge to that tensor. A leaf has no `node`."""

    __slots__ = ("base_node", "leaf")
    node: Node | None  # type: ignore[assignment]
    renew_view: ClassVar[Callable[[Tensor, Tensor], None]]  # from `view_gradients`, which builds on this module

    def __init__(self, node: Node | None, output: int, layout: Layout) -> None:
        self.node, self.output, self.layout = node, output, layout
        self.base_node: Node | None = None  # of a view: its base's node when this one was made
        self.leaf: weakref.ref[Leaf] | None = None


class Attached:
    """What stays with a tensor while its history changes. The hooks are those of a leaf."""

    __slots__ = ("after_accumulation", "grad", "hooks", "retains_grad", "tangents", "version_offset")

    def __init__(self) -> None:
        self.grad: Tensor | None = None
        self.hooks: Hooks = OrderedDict()
        self.after_accumulation: Hooks = OrderedDict()
        self.retains_grad = False
        self.tangents: weakref.WeakKeyDictionary[Any, Tensor] | None = None  # by `jvp` level
        self.version_offset: int | None = None  # from its storage's version, if it does not simply report that
