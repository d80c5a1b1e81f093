"""Replays the backward pass of a small graph.

The rules of built-in ops depend on nothing but what their nodes hold, so graphs with one signature take the same
launches. A rule that is a new closure each time never repeats.
"""

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torchless.capture.eager.flat import MOST_BYTES, DryRun, Flat, Refused
from torchless.capture.eager.repeats import Repeats
from torchless.core.autograd.backward import Pass
from torchless.core.autograd.graph import Rules, Saved
from torchless.core.autograd.nodes import Edge, Leaf, Node
from torchless.core.tensor import Tensor
from torchless.engine.backends.cpu.cpu_device import host

_repeats = Repeats()


class _Recording(NamedTuple):
    """Nodes are named by their positions."""

    flat: Flat  # takes the roots' gradients and the saved tensors, and then the saved numbers
    leaves: list[int]  # that get its results, from the last result to the first
    released: list[int]


def replay(running: Pass, roots: Sequence[tuple[Edge, Tensor]]) -> bool:
    """See `repeating.replay_pass`."""
    if not _repeats.is_open():
        return False
    nodes: list[Any] = []
    tensors: list[Tensor] = []
    numbers: list[float] = []
    if (signature := _signature(running, roots, nodes, tensors, numbers)) is None:
        _repeats.miss()
        return False
    recording = _repeats.find(signature, _recorded, running, roots, nodes)
    if recording is None or (found := recording.flat.run(tensors, numbers)) is None:
        return False
    del tensors
    for at in () if running.retain_graph else recording.released:
        nodes[at].saved = None
    for at in recording.leaves:
        running.deliver(nodes[at], [found.pop()])
    return True


def _signature(
    running: Pass, roots: Sequence[tuple[Edge, Tensor]], nodes: list[Any], tensors: list[Tensor], numbers: list[float]
) -> tuple[Any, ...] | None:
    """Also fills the three lists. None if the pass may run a program's code, or has an error to raise."""
    signature: list[Any] = [len(roots)]
    places: dict[Node, int] = {}
    sequences = []
    for root, gradient in roots:
        if type(gradient) is not Tensor or gradient._storage.backend is not host:
            return None
        if places.setdefault(root.node, len(nodes)) == len(nodes):
            nodes.append(root.node)
        signature += places[root.node], root.output, root.layout, gradient._layout
        tensors.append(gradient)
    for node in nodes:
        if node.watchers is not None:
            return None
        if type(node) is Leaf:
            kept = getattr(node.variable, "_attached", None)
            if kept is not None and (kept.hooks or kept.after_accumulation):
                return None
            signature.append(Leaf)
            sequences.append(-math.inf)
            continue
        if not isinstance(node, Rules) or (saved := node.saved) is None:
            return None
        if node.held or node.numbers:
            saved = saved.copy()
            for at in node.numbers:
                numbers.append(saved[at])
                saved[at] = float
            for at in node.held:
                if type(values := saved[at].if_intact()) is not Tensor:
                    return None
                saved[at] = values._layout
                tensors.append(values)
        signature += node.rules, node.form, node.held, node.outputs, len(saved), len(node.edges), *saved
        sequences.append(node.sequence)
        for edge in node.edges:
            if edge is None:
                signature.append(None)
                continue
            if (place := places.get(following := edge.node)) is None:
                place = places[following] = len(nodes)
                nodes.append(following)
            signature += place, edge.output, edge.layout
    signature += sorted(range(len(nodes)), key=sequences.__getitem__)  # which decides the order of each sum
    for edge in running.targets or ():
        if type(edge.node) is not Leaf:
            return None
        signature.append(places.get(edge.node))
    return tuple(signature)


def _recorded(running: Pass, roots: Sequence[tuple[Edge, Tensor]], nodes: Sequence[Any]) -> _Recording:
    asked = {edge.node for edge in running.targets or ()}
    leaves = [at for at, node in enumerate(nodes) if type(node) is Leaf and (node in asked or not asked)]
    if not leaves or sum(edge.layout.nbytes for node in nodes for edge in node.edges if edge) > MOST_BYTES:
        raise Refused("has no gradient, or too large ones")
    leaves.sort(key=lambda at: nodes[at].sequence)
    run = DryRun()
    twins: dict[Any, Any] = {node: Node("input", ()) if type(node) is Leaf else copy.copy(node) for node in nodes}

    def moved(edge: Edge) -> Edge:
        return Edge(twins[edge.node], edge.output, edge.layout)

    seeds = [(moved(edge), run.blank(gradient._layout)) for edge, gradient in roots]
    blanks = []  # a slot refers to its storage weakly
    for node, twin in twins.items():
        twin.sequence = node.sequence
        if type(node) is not Leaf:
            twin.edges, twin.saved = [edge and moved(edge) for edge in node.edges], list(node.saved)
            for at in node.numbers:
                twin.saved[at] = run.number()
            for at in node.held:
                blanks.append(run.blank(node.saved[at].values._layout))
                twin.saved[at] = Saved(blanks[-1])

    def gradients() -> list[Tensor]:
        targets = [Edge(twins[nodes[at]], 0, seeds[0][0].layout) for at in leaves]
        (inner := Pass(False, targets, captures=True)).run(seeds, create_graph=False)
        found = {at: each for at, each in zip(leaves, inner.captured.values()) if each is not None}
        leaves[:] = reversed(found)
        return list(found.values())

    flat = run.flattened(gradients)
    return _Recording(flat, leaves, [at for at, node in enumerate(nodes) if getattr(twins[node], "saved", ()) is None])
