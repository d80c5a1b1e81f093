"""The graph that ops record, and each tensor's place in it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torchless.core.autograd.nodes import Attached, Edge, History, Leaf, Node, sequence_now
from torchless.core.dispatch import state
from torchless.core.dispatch.batching import Batched
from torchless.core.dispatch.state import Level, active
from torchless.core.tensor import Tensor, wrap
from torchless.core.tensor import requires_grad as requires_grad
from torchless.core.tensor import tracking as tracking
from torchless.core.tensor.thread_state import changed as changed
from torchless.core.tensor.thread_state import grad_enabled as grad_enabled
from torchless.core.tensor.thread_state import mode as mode


def attached(tensor: Tensor) -> Attached:
    try:
        return tensor._attached
    except AttributeError:
        made = Attached()
    try:
        return tensor._attached  # another thread came first
    except AttributeError:
        tensor._attached = made
        return made


def retains_grad(tensor: Tensor) -> bool:
    return hasattr(tensor, "_attached") and tensor._attached.retains_grad


def tangents(tensor: Tensor) -> weakref.WeakKeyDictionary[Level, Tensor]:
    kept = attached(tensor)
    if kept.tangents is None:
        kept.tangents = weakref.WeakKeyDictionary()
    return kept.tangents


def _known_tangents(tensor: Tensor) -> dict[Level, Tensor]:
    return dict(tensor._attached.tangents or {}) if hasattr(tensor, "_attached") else {}


def differentiated(*operands: Any) -> bool:
    """Whether any derivative may be taken of an op on these, for a composite that has a shorter way without."""
    return tracking(*operands) or bool(active and state.level_of(state.tensors_in(operands)))


def differentiating() -> bool:
    """Whether what a backward rule computes may be differentiated in turn."""
    return mode.enabled or bool(active and state.thread.levels)


def _bare(tensor: Tensor, shown: bool = False) -> Tensor:
    if type(tensor) in state.subclasses or (shown and type(tensor._storage) is not Batched):
        with state.changed(levels=()):
            return tensor.detach()
    return wrap(tensor._storage, tensor._layout, tensor._offset)


def alias(tensor: Tensor, shown: bool = False) -> Tensor:
    """A tensor without its history, but with its tangents and its batch's history. If `shown`, modes see `detach`."""
    if not active:
        return wrap(tensor._storage, tensor._layout, tensor._offset)
    twin = _bare(tensor, shown)
    if any(isinstance(reason, Level) for reason in active):
        attached(twin).tangents = tangents(tensor)  # shared, since a result gets its tangent after it is saved
    return twin


def differentiable(tensor: Tensor, keeps_history: bool) -> Tensor:
    """The same values as a new tensor, with respect to which a gradient can be taken."""
    return tensor.view_as(tensor) if keeps_history and requires_grad(tensor) else alias(tensor).requires_grad_()


def layers(tensors: Iterable[Tensor | None]) -> Iterator[Tensor]:
    """The tensors, with the batches and tangents behind them. Each may have a history of its own."""
    for tensor in tensors:
        if tensor is not None:
            yield tensor
            yield from layers([getattr(tensor._storage, "whole", None), *_known_tangents(tensor).values()])


def without_history(tensor: Tensor) -> Tensor:
    """Drop the history of a tensor, its batches and its tangents. Unlike `detach`, this keeps the tangents."""
    storage = tensor._storage
    twin = storage.level.sample(without_history(storage.whole)) if type(storage) is Batched else _bare(tensor)
    for level, tangent in _known_tangents(tensor).items():
        tangents(twin)[level] = without_history(tangent)
    return twin


def set_history(tensor: Tensor, node: Node | None, output: int = 0) -> History:
    if (old := tensor._history) is not None and old.node is not None and node is not None and retains_grad(tensor):
        old.node.watched().retaining.pop(old.output, None)
        node.watched().retaining[output] = weakref.ref(tensor)
    tensor._history = history = History(node, output, tensor._layout)
    tensor._storage.tracked = True
    return history


def history_of(tensor: Tensor) -> History | None:
    """A view's history is made anew from its base's after a write to either."""
    base, history = tensor._base, tensor._history
    if (
        base is not None
        and base._history is not None
        and (history is None or history.base_node is not base._history.node)
        and not is_cut_off(tensor)
        # A leaf that began to require a gradient after the view was made gets none through it until a write.
        and (base._history.node is not None or getattr(tensor, "_viewed_at", None) != tensor._storage.version)
    ):
        History.renew_view(tensor, base)
    return tensor._history


def is_cut_off(tensor: Tensor) -> bool:
    """Whether it is a view that `no_grad` made. It says that it requires a gradient, and passes none to its base."""
    return tensor._base is not None and getattr(tensor, "_viewed_at", 0) is None


def has_history(tensor: Tensor) -> bool:
    return history_of(tensor) is not None


def leaf_of(tensor: Tensor, history: History) -> Leaf:
    if history.leaf is None or (node := history.leaf()) is None:
        history.leaf = weakref.ref(node := Leaf(tensor))
    return node


def edge_to(tensor: Tensor) -> Edge | None:
    if (history := tensor._history if tensor._base is None else history_of(tensor)) is None:
        return None
    if (node := history.node) is None:
        node = leaf_of(tensor, history)
    elif history.layout is tensor._layout:
        return history
    return Edge(node, history.output, tensor._layout)


def is_wanted(edge: Edge | None) -> bool:
    """Whether the running backward pass has any use for a gradient along this edge."""
    wanted = mode.passes[-1].wanted
    return edge is not None and (wanted is None or edge.node in wanted)


def already_freed() -> RuntimeError:
    return RuntimeError(
        "Trying to backward through the graph a second time (or directly access saved tensors after they have "
        "already been freed). Specify retain_graph=True if you need to backward through the graph a second time."
    )


class Saved:
    """A tensor that backward needs, which must not have been written since. `output` is its place among the results."""

    __slots__ = ("origin", "restore", "source", "values", "version")

    def __init__(self, tensor: Tensor, output: int | None = None) -> None:
        storage, hooks = tensor._storage, mode.saved_hooks
        if storage.inference and not mode.transforming:
            raise RuntimeError(
                "Inference tensors cannot be saved for backward. Make a clone outside inference mode, or use "
                "torch.no_grad() instead."
            )
        self.version, self.restore = storage.version, None
        self.source: weakref.ref[Tensor] | None = None
        self.origin: Edge | int | None = output  # an edge to its own node would be a cycle
        self.values: Any = tensor  # a subclass need not know `detach` to be an operand
        if not active or output is not None or type(tensor) not in state.subclasses:
            self.values = alias(tensor, output is not None) if active else wrap(storage, tensor._layout, tensor._offset)
            if output is None and hooks is None:
                self.source = weakref.ref(tensor)
        if output is None and storage.tracked:
            self.origin = edge_to(tensor)
            if self.origin is None and requires_grad(tensor):  # cut off, so it is a leaf
                self.origin = edge_to(differentiable(tensor, keeps_history=False))
        if hooks is not None:
            pack, self.restore = hooks
            with changed(enabled=False, saved_hooks=None):
                self.values = pack(self.values)

    def unpack(self, owner: Node) -> Tensor:
        """The values, with their history only if backward is itself being recorded."""
        if mode.enabled:
            return self.unpack_with_history(owner)
        values = self._values(owner)
        return alias(values, shown=True) if active and type(self.origin) is int else values

    def unpack_with_history(self, owner: Node) -> Tensor:
        values, origin = self._values(owner), self.origin
        if origin is None:
            return values
        node, output = origin.place if isinstance(origin, Edge) else (owner, origin)
        if isinstance(node, Leaf) and node.variable._storage is values._storage:
            return node.variable
        tensor = alias(values)
        set_history(tensor, node, output)
        return tensor

    def if_intact(self) -> Tensor | None:
        """The values, unless `unpack` would have more to do than return them."""
        if self.restore is not None or (storage := self.values._storage).version != self.version:
            return None
        return self.values if self.source is None or (now := self.source()) is None or now._storage is storage else None

    def _values(self, owner: Node) -> Tensor:
        values: Tensor = self.values if self.restore is None else self.restore(self.values)
        if self.restore is None and values._storage.version != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"[{values.dtype} {list(values.shape)}], saved by {owner.label}, is at version "
                f"{values._storage.version}; expected version {self.version} instead."
            )
        now = self.source() if self.source else None
        if now is None or now._storage is values._storage:
            return values
        # Its `.data` was set. Programs that swap weights between forward and backward count on the new ones.
        fits = (now.shape, now.dtype, now.device) == (values.shape, values.dtype, values.device)
        return alias(now) if fits else values


Table = tuple[tuple[int, Callable[..., Any], tuple[int, ...]], ...]
"""Rules in the order that they run: an edge's position, its function, and the saved items that this takes."""


SEPARATE, JOINT, SHARED = range(3)
"""The forms of rules: as for `record`, `record_jointly` and `record_together`."""


class Rules(Node):
    """A step of a built-in op. Its `rules` are one function, or a table if they are separate and for several edges.

    All share this class until a program looks, since Python reads attributes far faster from objects of one class.
    """

    numbers: tuple[int, ...] = ()  # where `saved` has real numbers that the rules only hand to kernels, as floats

    def __init__(
        self,
        label: str,
        edges: Sequence[Edge | None],
        rules: Any,
        saved: Any,
        held: tuple[int, ...] = (),
        result: Any = None,
    ) -> None:
        """The functions take the gradient, and then `saved`. That has tensors at the `held` positions."""
        for at in held:
            saved[at] = Saved(item, 0) if (item := saved[at]) is result else Saved(item)
        self.label, self.edges, self.outputs = label, edges, 1
        self.sequence, self.watchers = sequence_now(), None
        self.rules, self.saved, self.held = rules, saved, held
        self.form = SEPARATE

    def shown(self) -> Node:
        if "shows" not in vars(type(self)):
            self.__class__ = _shown_type(self.label, type(self))  # type: ignore[arg-type]
        return self

    def apply(self, gradients: list[Any]) -> Sequence[Any]:
        rules, saved, gradient = self.rules, self.saved, gradients[0]
        if self.held:
            if saved is None:
                raise already_freed()
            saved = saved.copy()
            for at in self.held:
                saved[at] = saved[at].unpack(self)
        if type(rules) is not tuple and not self.form:
            return (self.edges[0] and (rules(gradient, *saved) if saved else rules(gradient)),)
        edges, leading = self.edges, mode.passes[-1].wanted
        if self.form:
            wanted = [edge is not None and (leading is None or edge.node in leading) for edge in edges]
            found = rules(gradients if self.form == SHARED else gradient, wanted, *saved)
            return found if all(wanted) else [each if is_used else None for is_used, each in zip(wanted, found)]
        results = [None] * len(edges)
        for at, function, picks in rules:
            if (edge := edges[at]) is not None and (leading is None or edge.node in leading):
                results[at] = function(gradient, *map(saved.__getitem__, picks)) if picks else function(gradient)
        return results

    def release(self) -> None:
        if self.held:
            self.saved = None


def tensor_positions(items: Sequence[Any]) -> tuple[int, ...]:
    positions: tuple[int, ...] = ()
    for at, item in enumerate(items):
        if isinstance(item, Tensor):
            positions += (at,)
    return positions


@functools.cache
def label(name: str) -> str:
    return "".join(word[:1].upper() + word[1:] for word in name.split("_")) + "Backward0"


@functools.cache
def _shown_type(name: str, base: type) -> Any:
    """Programs tell steps apart by the name of `grad_fn`'s class."""
    return type(name, (base,), {"shows": base})


def rename(node: Node, name: str) -> None:
    node.label = label(name)
    node.__class__ = vars(type(node)).get("shows", type(node))


def named(result: Tensor, name: str) -> Tensor:
    """Name the last step of a composite op, which made `result`, after the whole op."""
    if result._history is not None and isinstance(node := result._history.node, Rules):
        node.expand()
        rename(node, name)
    return result


def edges_to(inputs: Sequence[Tensor | None]) -> list[Edge | None]:
    """Later nodes run first, so making leaves from right to left lets them get their gradients from left to right."""
    edges = []
    for input in inputs[::-1]:
        edges.append(None if input is None else edge_to(input))
    return edges[::-1]


def unchanged(gradient: Tensor) -> Tensor:
    """The rule of a copy. Backward converts a gradient to its tensor's dtype and device."""
    return gradient


def record_one(result: Tensor, label: str, input: Tensor, rule: Any, saved: Any, held: tuple[int, ...] = ()) -> None:
    """`record` for a hot op with one input that it has found to require a gradient. See `Rules` for the rest."""
    if result._layout.dtype._kind in "fc":
        set_history(result, Rules(label, (edge_to(input),), rule, saved, held, result))


def record(result: Tensor, name: str, *rules: tuple[Any, ...], last_first: bool = False) -> Tensor:
    """Give `result` a history, if any input needs one. A rule is `(input, function, *saved)`.

    `function(gradient, *saved)` returns that input's gradient, which may still be broadcast or of another dtype. It
    must get the tensors whose values it reads through `saved`, not through a closure. `result` may be among them.
    A function that is the same object each time lets `capture.eager` replay the graph.
    The rules run in their order, or `last_first`. Only a primitive's backward rule may call this.
    """
    if not mode.enabled or result._layout.dtype._kind not in "fc":
        return result
    needed = []
    for rule in rules:
        if isinstance(input := rule[0], Tensor) and (input._history is not None or requires_grad(input)):
            needed.append(rule)
    if len(needed) == 1:
        input, function, *saved = needed[0]
        record_one(result, label(name), input, function, saved, tensor_positions(saved))
    elif needed:
        table, saved = _tabulated(needed)
        edges, table = edges_to([rule[0] for rule in needed]), table[::-1] if last_first else table
        set_history(result, Rules(label(name), edges, table, saved, tensor_positions(saved), result))
    return result


def _tabulated(rules: Sequence[tuple[Any, ...]]) -> tuple[Table, list[Any]]:
    """Rules often share a tensor, and hooks should pack it once."""
    positions: dict[int, int] = {}
    saved: list[Any] = []
    table = []
    for at, (_, function, *items) in enumerate(rules):
        picks: tuple[int, ...] = ()
        for item in items:
            if (position := positions.setdefault(id(item), len(saved))) == len(saved):
                saved.append(item)
            picks += (position,)
        table.append((at, function, picks))
    return tuple(table), saved


def record_jointly(
    result: Tensor, name: str, inputs: Sequence[Tensor | None], function: Callable[..., Any], *saved: Any
) -> Tensor:
    """`record` for several inputs whose gradients share their work.

    `function(gradient, wanted, *saved)` gets a boolean for each input, and returns an item for each.
    """
    if tracking(*inputs):
        node = Rules(label(name), edges_to(inputs), function, [*saved], tensor_positions(saved), result)
        node.form = JOINT
        set_history(result, node)
    return result


def record_together(
    results: Sequence[Tensor], name: str, inputs: Sequence[Tensor], function: Callable[..., Any], *saved: Any
) -> None:
    """`record_jointly` for several results, none of them saved. `function` gets a list of gradients, or of None."""
    if tracking(*inputs):
        node = Rules(label(name), edges_to(inputs), function, [*saved], tensor_positions(saved))
        node.outputs, node.form = len(results), SHARED
        for output, result in enumerate(results):
            set_history(result, node, output)
