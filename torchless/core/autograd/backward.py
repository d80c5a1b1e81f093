"""Runs the recorded graph backward."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from heapq import heappop, heappush
from operator import attrgetter
from typing import Any

from torchless.core.autograd import graph, sparse_gradients
from torchless.core.autograd.handles import Hooks
from torchless.core.autograd.nodes import Edge, Leaf, Node, Place
from torchless.core.autograd.view_gradients import Patch
from torchless.core.dispatch import repeating, state
from torchless.core.dispatch.batching import Batch, Batched
from torchless.core.dispatch.operators import aten_overloads
from torchless.core.dispatch.state import active, diverted
from torchless.core.lazy import observing
from torchless.core.lazy.generating import filled
from torchless.core.tensor import Tensor, devices, dtypes, math_bits, memory_formats, uninitialised, wrap
from torchless.core.tensor.layout import Layout, packed
from torchless.core.tensor.thread_state import mode
from torchless.engine.environment import fork_safe_lock

_sequence_of = attrgetter("sequence")
_accumulating = fork_safe_lock()  # passes in several threads may add to one `.grad`


def _fit(gradient: Tensor, layout: Layout) -> Tensor:
    actual = gradient._layout
    if actual.math_bits:  # so that no rule meets one
        gradient = gradient.clone()
    if actual.shape != layout.shape:
        gradient = gradient.sum_to_size(layout.shape) if actual.rank >= layout.rank else gradient.expand(layout.shape)
    if gradient._layout.dtype is layout.dtype and actual.device is layout.device:
        return gradient
    if actual.dtype.is_complex and not layout.dtype.is_complex:
        gradient = gradient.real
    return gradient.to(layout.device, layout.dtype)


def _through_hooks(gradient: Tensor, hooks: Hooks) -> Tensor:
    for hook in list(hooks.values()):
        if (replaced := hook(gradient)) is None:
            continue
        if not isinstance(replaced, Tensor):
            raise TypeError(f"expected a Tensor or None, but a hook returned '{type(replaced).__name__}'")
        if (replaced.shape, replaced.dtype, replaced.device) != (gradient.shape, gradient.dtype, gradient.device):
            raise RuntimeError("a hook has changed the size, type or device of a gradient")
        gradient = math_bits.resolved(replaced)
    return gradient


def _through_node_hooks(gradients: Sequence[Any], hooks: Hooks, *extra: Any) -> list[Any]:
    for hook in list(hooks.values()):
        if (replaced := hook(tuple(gradients), *extra)) is not None:
            if len(replaced) != len(gradients):
                raise RuntimeError(f"a hook returned {len(replaced)} gradients, but {len(gradients)} were expected")
            gradients = math_bits.resolved(list(replaced))
    return list(gradients)


def _holders(tensor: Tensor) -> int:
    return sys.getrefcount(tensor._storage)


_ONE_TENSOR = _holders(uninitialised(packed((), dtypes.float32, devices.CPU)))


def _accumulate(variable: Tensor, gradients: list[Any]) -> None:
    """Add the one gradient to `variable.grad`. It comes in a list so that the caller need not hold on to it."""
    kept, gradient = graph.attached(variable), gradients[0]
    if kept.grad is not None:
        in_place = not mode.enabled and (gradient.is_sparse or not kept.grad.is_sparse)
        kept.grad = kept.grad.add_(gradient) if in_place else sparse_gradients.total(kept.grad, gradient)
        return
    if gradient.is_sparse:
        kept.grad = gradient.clone()
        return
    layout = variable._layout
    if not (is_as_leaf := gradient._layout is layout and layout.dense):
        format = None if layout.dense else memory_formats.contiguous_format
        layout = memory_formats.like(layout, layout.dtype, layout.device, format)
    if active and (type(gradient) in state.subclasses or state.level_of([gradient])):
        if type(gradient._storage) is Batched:
            raise RuntimeError("vmap: backward() cannot store a gradient for each sample. Use torch.func.grad.")
        kept.grad = gradient.clone()
        return
    if not mode.enabled and (is_as_leaf or gradient._layout.is_packed(layout.order())):
        gradient = gradients[0] = wrap(gradient._storage, layout, gradient._offset)
        whole = gradient._storage.nbytes == layout.nbytes and not gradient._storage.exposed
        if whole and _holders(gradient) == _ONE_TENSOR:  # nobody else can see these values
            kept.grad = gradient.detach() if active else gradient
            return
    kept.grad = gradient.new_empty_strided(layout.shape, layout.strides).copy_(gradient)


def _nodes_leading_to(targets: set[Node], roots: Iterable[Node]) -> set[Node]:
    reachable, unvisited, earliest = {*roots}, [*roots], min(map(_sequence_of, targets))
    has_dead_end = False
    for node in unvisited:
        goes_on = False
        for edge in node.edges:
            if edge is not None and (following := edge.node).sequence >= earliest:
                goes_on = True
                if following not in reachable:
                    reachable.add(following)
                    unvisited.append(following)
        has_dead_end = has_dead_end or not (goes_on or node in targets)
    if not has_dead_end:
        return reachable | targets
    leading = set(targets)
    for node in sorted(reachable, key=_sequence_of):
        if node.leads_to(leading):
            leading.add(node)
    return leading


def _first_readers(roots: Iterable[Node]) -> dict[Node, float]:
    """For each node below the roots, the sequence number of the earliest that has an edge to it."""
    first: dict[Node, float] = {}
    unvisited = list(roots)
    while unvisited:
        reader = unvisited.pop()
        for edge in filter(None, reader.edges):
            if edge.node not in first:
                unvisited.append(edge.node)
            first[edge.node] = min(reader.sequence, first.get(edge.node, reader.sequence))
    return first


class _Milestone(Node):
    def __init__(self, callback: Callable[[], None]) -> None:
        super().__init__("Milestone", ())
        self.callback = callback


class Pass:
    """One run backward. With `targets`, it runs only the nodes on the way to those.

    If it `captures`, the targets' gradients go to `captured` and no leaf's `.grad` changes.
    """

    def __init__(self, retain_graph: bool, targets: Sequence[Edge] | None = None, captures: bool = False) -> None:
        self.retain_graph, self.targets, self.captures = retain_graph, targets, captures
        self.captured: dict[Place, Tensor | None] = {}
        self.wanted: set[Node] | None = None
        self._doubtful: set[Node] = set()  # the wanted nodes that may lead to no other
        for edge in targets or ():
            self._doubtful.add(edge.node)
            if captures:
                self.captured[edge.place] = None
        self._detects_nan = mode.detects_nan
        self.node: Node | None = None  # the one that is running
        self.callbacks: list[Callable[[], None]] = []  # for when it has finished
        self._totals: dict[Node, list[Any]] = {}  # of the gradients that have arrived for each output
        self._patched: set[Place] = set()  # whose total was made here to take patches, and nobody else has seen
        self._latest_first: list[tuple[float, float, Node]] = []
        self._given_sparse: set[Node] = set()
        self._roots: list[Node] = []
        self._first_readers: dict[Node, float] | None = None

    def run(self, roots: Sequence[tuple[Edge, Tensor]], create_graph: bool) -> None:
        self._roots = [edge.node for edge, _ in roots]
        if observing.observers and (observer := observing.current()):
            observer.before_backward(self._roots, accumulates=not self.captures)
        is_recorded = create_graph or observing.observers
        before = mode.enabled, mode.inference, mode.passes
        try:
            mode.enabled, mode.inference, mode.passes = create_graph, False, (*before[2], self)
            if is_recorded or self._detects_nan or not repeating.replay_pass(self, roots):
                self._visit_all(roots)
        finally:
            mode.enabled, mode.inference, mode.passes = before

    def _visit_all(self, roots: Sequence[tuple[Edge, Tensor]]) -> None:
        if self.targets is not None:
            for edge in self.targets:
                edge.node.unfold()
            self.wanted = _nodes_leading_to({edge.node for edge in self.targets}, self._roots)
        for edge, gradient in roots:
            self._send(edge, gradient)
        while self._latest_first:
            node = heappop(self._latest_first)[2]
            node.callback() if type(node) is _Milestone else self._visit(node)
        for callback in self.callbacks:
            callback()

    def deliver(self, leaf: Leaf, gradients: list[Any]) -> None:
        """For a replay: the whole gradient of a leaf without hooks."""
        leaf.was_reached = True
        if self.captures:
            self.captured[leaf, 0] = gradients[0]
        else:
            self._finish_leaf(leaf.variable, gradients)

    def admit(self, nodes: Iterable[Node]) -> None:
        """Take in nodes, earliest first, that were made or changed after it began."""
        if self.wanted is not None:
            for node in nodes:
                self._doubtful.add(node)
                if node.leads_to(self.wanted):
                    self.wanted.add(node)

    def call_at(self, sequence: int, callback: Callable[[], None]) -> None:
        """Call back once the nodes have run that were made after `nodes.sequence_now()` gave `sequence`."""
        milestone = _Milestone(callback)
        heappush(self._latest_first, (-sequence, milestone.sequence, milestone))

    def _turn(self, node: Leaf) -> float:
        """A leaf's place in the order. One that an earlier graph kept alive would come last, but its gradient is
        complete once its earliest reader has run, and hooks that reduce or free gradients need it then.
        """
        was_reached, node.was_reached = node.was_reached, True
        if not was_reached:
            return node.sequence
        if self._first_readers is None:
            self._first_readers = _first_readers(self._roots)
        return self._first_readers.get(node, node.sequence) - 0.5

    def _send(self, edge: Edge, gradient: Any) -> None:
        node, output, layout = edge.node, edge.output, edge.layout
        if self.wanted is not None and node not in self.wanted:
            return
        if (totals := self._totals.get(node)) is None:
            totals = self._totals[node] = [None] * node.outputs
            order = -node.sequence
            heappush(self._latest_first, (-self._turn(node) if type(node) is Leaf else order, order, node))
        total = totals[output]
        if type(gradient) is not Tensor:
            if type(gradient) is Patch:
                totals[output] = gradient.added_to(total, total is not None and (node, output) in self._patched)
                self._patched.add((node, output))
                return
            if gradient.is_sparse:
                self._given_sparse.add(node)
        if gradient._layout is not layout or layout.math_bits:
            gradient = _fit(gradient, layout)
        if total is None:
            totals[output] = gradient
        else:
            totals[output] = sparse_gradients.total(total, gradient) if self._given_sparse else total + gradient

    def _visit(self, node: Node) -> None:
        self.node, gradients, is_leaf = node, self._totals.pop(node), type(node) is Leaf
        if (is_leaf or node.watchers or node in self._doubtful) and not self._prepare(node, gradients):
            return
        if is_leaf:
            results: Sequence[Any] = self._finish_leaf(node.variable, gradients)  # type: ignore[attr-defined]
            if not node.watchers:
                return
        else:
            results = sparse_gradients.applied(node, gradients) if node in self._given_sparse else node.apply(gradients)
        if (node.watchers and node.watchers.after) or self._detects_nan:
            results = self._inspect(node, results, gradients)
        at = 0
        for edge in node.edges:
            if edge is not None and (gradient := results[at]) is not None:
                self._send(edge, gradient)
            at += 1  # noqa: SIM113  (faster than `enumerate` for so few)
        if not self.retain_graph:
            node.release()

    def _prepare(self, node: Any, gradients: list[Any]) -> bool:
        """Pass the gradients through the hooks, and capture them. Returns whether the node itself is to run."""
        is_doubtful = node in self._doubtful
        if node.watchers or is_doubtful or graph.attached(node.variable).hooks:
            self._show_to_tensors(node, gradients)
        if is_doubtful and (self.captures or node.edges) and not node.leads_to(self.wanted):
            return False
        if node.watchers:
            gradients[:] = _through_node_hooks(gradients, node.watchers.before)
            return any(gradient is not None for gradient in gradients)
        return True

    def _show_to_tensors(self, node: Node, gradients: list[Any]) -> None:
        for output in range(len(gradients)):
            if gradients[output] is None:
                continue
            if type(node) is Leaf and hasattr(node.variable, "_attached"):
                gradients[0] = _through_hooks(gradients[0], node.variable._attached.hooks)
            if node.watchers:
                gradients[output] = _through_hooks(gradients[output], node.watchers.tensor_hooks[output])
                if output in node.watchers.retaining and (tensor := node.watchers.retaining[output]()) is not None:
                    with _accumulating:
                        kept, new = graph.attached(tensor), gradients[output]
                        kept.grad = new.clone() if kept.grad is None else sparse_gradients.total(kept.grad, new)
            if (node, output) in self.captured:
                self.captured[node, output] = gradients[output]

    @staticmethod
    def _finish_leaf(variable: Tensor, gradients: list[Any]) -> tuple[()]:
        if variable._history is not None:
            with _accumulating:
                _accumulate(variable, gradients)
            for hook in list(hooks.values()) if (hooks := variable._attached.after_accumulation) else ():
                if hook(variable) is not None:
                    raise RuntimeError("Tensor post accumulate grad hooks should return None.")
        return ()

    @staticmethod
    def _inspect(node: Node, results: Sequence[Any], gradients: list[Any]) -> Sequence[Any]:
        whole = [result.added_to(None, False) if isinstance(result, Patch) else result for result in results]
        results = [
            None if result is None or edge is None else _fit(result, edge.layout)
            for edge, result in zip(node.edges, whole)
        ]
        for position, result in enumerate(results if mode.detects_nan else ()):
            if result is not None and result.isnan().any():
                raise RuntimeError(f"Function '{node.label}' returned nan values in its {position}th output.")
        return _through_node_hooks(results, node.watchers.after, tuple(gradients)) if node.watchers else results


def _as_tuple(tensors: Any) -> tuple[Any, ...]:
    return (tensors,) if isinstance(tensors, Tensor) else tuple(tensors)


def _roots(tensors: Any, gradients: Any) -> list[tuple[Edge, Tensor]]:
    tensors = _as_tuple(tensors)
    gradients = (None,) * len(tensors) if gradients is None else _as_tuple(gradients)
    if len(gradients) != len(tensors):
        raise RuntimeError(f"got {len(tensors)} tensors and {len(gradients)} gradients")
    roots = []
    for position, (tensor, gradient) in enumerate(zip(tensors, gradients)):
        if (edge := graph.edge_to(tensor)) is None:
            raise RuntimeError(f"element {position} of tensors does not require grad and does not have a grad_fn")
        if gradient is None:
            if (layout := tensor._layout).numel != 1 or layout.dtype.is_complex:
                kind = "real scalar" if layout.dtype.is_complex else "scalar"
                raise RuntimeError(f"grad can be implicitly created only for {kind} outputs")
            if diverted or type(tensor) is not Tensor:
                gradient = aten_overloads("ones_like")[0](tensor) if active else tensor.new_ones(layout.shape)
            else:
                gradient = filled(1, packed(layout.shape, layout.dtype, layout.device))
        elif not isinstance(gradient, Tensor):
            raise TypeError(f"gradients can be either Tensors or None, but got {type(gradient).__name__}")
        elif gradient.shape != tensor.shape or gradient.dtype.is_complex != tensor.dtype.is_complex:
            raise RuntimeError(
                f"Mismatch in shape or type: grad_output[{position}] is {gradient.dtype} of {gradient.shape} and "
                f"output[{position}] is {tensor.dtype} of {tensor.shape}."
            )
        roots.append((edge, gradient))
    return roots


def _targets(inputs: Sequence[Tensor]) -> list[Edge]:
    if not inputs:
        raise RuntimeError("`inputs` argument cannot be empty.")
    edges = [edge for tensor in inputs if (edge := graph.edge_to(tensor)) is not None]
    if len(edges) < len(inputs):
        raise RuntimeError("One of the differentiated Tensors does not require grad")
    return edges


def backward(
    tensors: Any,
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    """Add the gradients of `tensors` to the `.grad` of every leaf, or only of `inputs`."""
    roots, targets = _roots(tensors, grad_tensors), None
    if inputs is not None:
        targets = _targets(inputs := _as_tuple(inputs))
        for tensor in inputs:
            tensor.retain_grad()
    Pass(create_graph if retain_graph is None else retain_graph, targets).run(roots, create_graph)


def grad(
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """The gradients of `outputs` by each of `inputs`. `only_inputs` has no effect, as in PyTorch."""
    if materialize_grads and allow_unused is False:
        raise ValueError("Expected allow_unused to be True or not passed when materialize_grads=True")
    outputs, inputs = _as_tuple(outputs), _as_tuple(inputs)
    if is_grads_batched:
        wholes = _as_tuple(grad_outputs)
        with Batch(len(wholes[0])) as batch:
            samples = [whole if whole is None else batch.sample(whole) for whole in wholes]
            found = grad(
                outputs, inputs, samples, retain_graph, create_graph, True, allow_unused, False, materialize_grads
            )
        return tuple(None if sample is None else batch.whole(sample) for sample in found)
    roots, targets = _roots(outputs, grad_outputs), _targets(inputs)
    run = Pass(create_graph if retain_graph is None else retain_graph, targets, captures=True)
    run.run(roots, create_graph)
    captured = [run.captured[edge.place] for edge in targets]
    for position, tensor in enumerate(inputs):
        if captured[position] is None and materialize_grads:
            captured[position] = tensor.new_zeros(tensor.shape).requires_grad_(create_graph)
        elif captured[position] is None and not allow_unused:
            raise RuntimeError(
                f"The differentiated Tensor at index {position} appears to not have been used in the graph. "
                "Set allow_unused=True if this is the desired behavior."
            )
    return tuple(captured)
