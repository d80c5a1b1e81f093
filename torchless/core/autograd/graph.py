"""The graph that ops record, and each tensor's place in it."""

from __future__ import annotations

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torchless.core.layout import Layout
from torchless.core.tensor import Tensor, wrap


class _Mode(threading.local):
    enabled = True


mode = _Mode()
_sequence = itertools.count()


@contextlib.contextmanager
def grad_enabled(enabled: bool) -> Iterator[None]:
    previous, mode.enabled = mode.enabled, enabled
    try:
        yield
    finally:
        mode.enabled = previous


class Edge(NamedTuple):
    """Where a gradient goes: to one output of a node. It is first summed and cast to fit `layout`."""

    node: Node
    output: int
    layout: Layout


class Node:
    """One step of backward. Its edges lead to nodes that were made earlier."""

    def __init__(self, name: str, edges: Sequence[Edge | None], outputs: int = 1) -> None:
        self.label, self.edges, self.outputs = name, edges, outputs
        self.sequence = next(_sequence)

    def apply(self, gradients: list[Tensor | None]) -> Sequence[Tensor | None]:
        """A gradient for each edge, given one for each output."""
        raise NotImplementedError

    def release(self) -> None:
        """Drop what was saved for `apply`."""


class Leaf(Node):
    def __init__(self, variable: Tensor) -> None:
        super().__init__("AccumulateGrad", ())
        self.variable = variable


class History:
    """Of a tensor that requires a gradient. A leaf has no `node`."""

    __slots__ = ("base_node", "grad", "leaf", "node", "output")

    def __init__(self, node: Node | None = None, output: int = 0) -> None:
        self.node, self.output = node, output
        self.base_node: Node | None = None  # of a view: its base's node when this one was made
        self.leaf: Callable[[], Leaf | None] = lambda: None
        self.grad: Tensor | None = None


def set_history(tensor: Tensor, node: Node | None, output: int = 0) -> History:
    tensor._history = history = History(node, output)
    tensor._storage.tracked = True
    return history


def requires_grad(tensor: Tensor) -> bool:
    return tensor._history is not None or (tensor._base is not None and tensor._base._history is not None)


def tracking(*operands: Any) -> bool:
    """Whether an op on these must be recorded. Anything that is not a tensor is passed over."""
    for operand in operands:
        if isinstance(operand, Tensor) and operand._storage.tracked and requires_grad(operand):
            return mode.enabled
    return False


def history_of(tensor: Tensor) -> History | None:
    """A view's history is made anew from its base's after a write to either."""
    base, history = tensor._base, tensor._history
    if (
        base is not None
        and base._history is not None
        and (history is None or history.base_node is not base._history.node)
    ):
        from torchless.core.autograd.views import record_view

        record_view(tensor, base)
    return tensor._history


def edge_to(tensor: Tensor) -> Edge | None:
    if (history := history_of(tensor)) is None:
        return None
    node = history.node or history.leaf()
    if node is None:
        node = Leaf(tensor)
        history.leaf = weakref.ref(node)
    return Edge(node, history.output, tensor._layout)


class Saved:
    """A tensor that backward needs, which must not have been written since."""

    __slots__ = ("edge", "values", "version")

    def __init__(self, tensor: Tensor, is_result: bool) -> None:
        self.values = wrap(tensor._storage, tensor._layout, tensor._offset)
        self.version = tensor._storage.version
        self.edge: Edge | bool | None = (
            True if is_result else edge_to(tensor)
        )  # an edge to its own node would be a cycle

    def unpack(self, owner: Node) -> Tensor:
        values = self.values
        if values._storage.version != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"[{values.dtype} {list(values.shape)}], saved by {owner.label}, is at version {values._storage.version}; "
                f"expected version {self.version} instead."
            )
        if not mode.enabled or self.edge is None:
            return values
        tensor = wrap(values._storage, values._layout, values._offset)
        set_history(tensor, *(self.edge[:2] if isinstance(self.edge, Edge) else (owner, 0)))
        return tensor


class _Rules(Node):
    def __init__(self, name: str, result: Tensor, rules: Sequence[tuple[Any, ...]]) -> None:
        edges = [edge_to(rule[0]) for rule in rules]
        self._rules: list[tuple[Callable[..., Tensor], list[Any]]] | None = [
            (function, [Saved(item, item is result) if isinstance(item, Tensor) else item for item in saved])
            for _, function, *saved in rules
        ]
        super().__init__(f"{name}Backward0", edges)

    def apply(self, gradients: list[Tensor | None]) -> Sequence[Tensor | None]:
        if self._rules is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time (or directly access saved tensors after they have "
                "already been freed). Specify retain_graph=True if you need to backward through the graph a second time."
            )
        return [
            function(gradients[0], *[item.unpack(self) if isinstance(item, Saved) else item for item in saved])
            for function, saved in self._rules
        ]

    def release(self) -> None:
        if self._rules and any(isinstance(item, Saved) for _, saved in self._rules for item in saved):
            self._rules = None


def record(result: Tensor, name: str, *rules: tuple[Any, ...]) -> Tensor:
    """Give `result` a history, if any input needs one. A rule is `(input, function, *saved)`.

    `function(gradient, *saved)` returns that input's gradient, which may still be broadcast or of another dtype. It
    must get the tensors whose values it reads through `saved`, not through a closure. `result` may be among them.
    """
    needed = [rule for rule in rules if tracking(rule[0])]
    if needed and result._layout.dtype._kind in "fc":
        node = _Rules(name, result, needed)
        set_history(result, node)
    return result
