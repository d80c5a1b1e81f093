"""Replays the backward pass of a small eager graph on the CPU, once the same graph has come several times.

A graph's *signature* has all that its rules can see but their tensors' values. The rules of built-in ops depend on
nothing else, so graphs with one signature take the same launches. A rule that is a new closure each time never repeats.
"""

import math
from collections.abc import Sequence
from typing import Any

from torchless.capture.training.flat_pass import FlatPass, recorded
from torchless.core.autograd.backward import Pass
from torchless.core.autograd.graph import Rules
from torchless.core.autograd.nodes import Edge, Leaf, Node
from torchless.core.dispatch import state
from torchless.core.dispatch.state import active, diverted
from torchless.core.forms import registry
from torchless.core.primitives import settings
from torchless.core.tensor import Tensor, dtypes
from torchless.core.tensor.shape_caches import charge
from torchless.engine.backends.cpu.cpu_device import host

_SIGHTINGS = 3  # at which a graph is recorded
_PATIENCE, _LONGEST_PAUSE = 16, 64  # passes


class _Misses:
    """Where graphs do not repeat, ever fewer passes pay for a signature."""

    in_a_row = pause = 0

    @classmethod
    def add(cls, count: int = 1) -> None:
        cls.in_a_row += count
        cls.pause = min(max(cls.in_a_row - _PATIENCE, 0), _LONGEST_PAUSE)


class _Known:
    def __init__(self, signature: tuple[Any, ...], flat: FlatPass) -> None:
        self.signature, self.flat = signature, flat
        self.zeros = [(at, each) for at, each in enumerate(signature) if isinstance(each, float | complex) and not each]

    def matches(self, signature: tuple[Any, ...]) -> bool:
        """0.0 equals -0.0, but their quotients differ."""
        return signature == self.signature and (
            not self.zeros or all(repr(signature[at]) == repr(zero) for at, zero in self.zeros)
        )


@settings.route_cache
def _by_hash(*ambient: Any) -> dict[int, Any]:
    """A `_Known`, or how often the graph has come. Only the signatures of recorded graphs are kept."""
    return {}


def replay(running: Pass, roots: Sequence[tuple[Edge, Tensor]]) -> bool:
    """Do the pass's work, or else nothing. See `Pass.replay`."""
    if _Misses.pause > 0:
        _Misses.pause -= 1
        return False
    if diverted and _is_watched():
        return False
    nodes: list[Any] = []
    tensors: list[Tensor] = []
    try:
        key = hash(signature := _signature(running, roots, nodes, tensors))
    except TypeError:  # a rule takes a list
        signature = None
    if signature is None:
        _Misses.add()
        return False
    table = _by_hash(settings.deterministic, settings.deterministic_warn_only, dtypes.default, bool(active))
    if type(known := table.get(key, 0)) is _Known and known.matches(signature):
        _Misses.in_a_row = 0
    elif (known := _sighted(table, key, signature, running, roots, nodes)) is None:
        return False
    if (found := known.flat.run(tensors)) is None:
        return False
    del tensors
    for at in () if running.retain_graph else known.flat.released:
        nodes[at].saved = None
    for at in known.flat.leaves:
        running.deliver(nodes[at], [found.pop()])
    return True


def _is_watched() -> bool:
    thread = state.thread
    return bool(registry._thread.interceptors or thread.modes or thread.levels or thread.in_handler)


def _sighted(table: dict[int, Any], key: int, signature: tuple[Any, ...], *graph: Any) -> _Known | None:
    _Misses.add()
    if type(count := table.get(key, 0)) is _Known:
        return None
    charge()
    table[key] = count + 1
    if count + 1 != _SIGHTINGS:
        return None
    _Misses.add(_SIGHTINGS)
    if (flat := recorded(*graph)) is None:
        return None
    charge(len(signature) // 8)
    known = table[key] = _Known(signature, flat)
    return known


def _signature(
    running: Pass, roots: Sequence[tuple[Edge, Tensor]], nodes: list[Any], tensors: list[Tensor]
) -> tuple[Any, ...] | None:
    """Also lists the nodes and the tensors. None if the pass may run a program's code, or has an error to raise."""
    signature: list[Any] = [len(roots)]
    numbers: dict[Node, int] = {}
    sequences = []
    for edge, gradient in roots:
        if type(gradient) is not Tensor or gradient._storage.backend is not host:
            return None
        if numbers.setdefault(edge.node, len(nodes)) == len(nodes):
            nodes.append(edge.node)
        signature += numbers[edge.node], edge.output, edge.layout, gradient._layout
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
        if node.held:
            saved = saved.copy()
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
            if (number := numbers.get(following := edge.node)) is None:
                number = numbers[following] = len(nodes)
                nodes.append(following)
            signature += number, edge.output, edge.layout
    signature += sorted(range(len(nodes)), key=sequences.__getitem__)  # which decides the order of each sum
    for edge in running.targets or ():
        if type(edge.node) is not Leaf:
            return None
        signature.append(numbers.get(edge.node))
    return tuple(signature)
