"""Stands in the autograd graph for all the steps of a replayed call.

Each result's `grad_fn` only hands its gradient to one node, which replays the backward pass. When a program needs the
steps themselves, they are unfolded from the template, and the results' nodes turn into them.
"""

import functools
import operator
import weakref
from collections.abc import Sequence
from typing import Any

from torchless.capture import reports, room
from torchless.capture.guards import ambient
from torchless.capture.guards.checks import Values
from torchless.capture.training import passes
from torchless.capture.training.graph_copy import Substitute
from torchless.capture.training.template import Template
from torchless.core.autograd import graph
from torchless.core.autograd.graph import mode
from torchless.core.autograd.nodes import Edge, Node, Watchers
from torchless.core.lazy import observing
from torchless.core.tensor import Tensor
from torchless.core.tensor.storage import Storage
from torchless.engine.environment import fork_safe_lock

_version_of = operator.attrgetter("version")
_FREED = Storage(None, 0)
_unfolding = fork_safe_lock()


class Folded(Node):
    def __init__(self, template: Template, values: Values, saved: list[Storage], originals: list[Storage]) -> None:
        """Gives the results among `values` their histories. Some of `saved` may be copies of the `originals`."""
        edges: list[Any] = [graph.edge_to(values[place]) for place in template.inputs]
        super().__init__("CompiledFunctionBackward", edges, len(template.exits))
        self._template, self._saved, self._originals = template, saved, originals
        self._versions = list(map(_version_of, originals))
        self._sources = {place: weakref.ref(values[place]) for place in template.sources}
        self._source_storages = [id(values[place]._storage) for place in self._sources]  # `originals` holds them
        self._calls = [values[place] for place in template.calls]
        self._released: Sequence[int] = ()
        self._freed = passes.Freed((), (), ())
        template.uses += 1
        fronts = {exit.node: _front_type(type(template.nodes[exit.node]).__name__)() for exit in template.exits}
        for position, front in fronts.items():
            model = template.nodes[position]
            front.label, front.outputs, front.edges = model.label, model.outputs, [None] * model.outputs
            front.sequence, front.folded = template.sequence_of(position, self.sequence), self
        for output, exit in enumerate(template.exits):
            fronts[exit.node].edges[exit.output] = Edge(self, output, exit.layout)
        self._fronts = {position: weakref.ref(front) for position, front in fronts.items()}
        for place, exit in template.histories.items():
            graph.set_history(values[place], fronts[exit.node], exit.output)
        for place in template.histories:
            if (base := values[place]._base) is not None and base._history is not None:
                values[place]._history.base_node = base._history.node

    def may_replay(self, gradients: passes.Gradients) -> bool:
        if mode.enabled or mode.detects_nan or observing.current() or ambient.obstacle() or ambient.interceptors():
            return False
        if self._template.needs and not room.can_spare(self._template.needs):
            return False
        is_intact = not self._released and list(map(_version_of, self._originals)) == self._versions
        return is_intact and self._template.refusal is None and passes.are_plain(gradients) and not self._is_rebound()

    def _is_rebound(self) -> bool:
        """Whether a saved input's `.data` was set since the forward pass."""
        pairs = zip(map(operator.call, self._sources.values()), self._source_storages)
        return any(tensor is not None and id(tensor._storage) != storage for tensor, storage in pairs)

    def apply(self, gradients: list[Tensor | None]) -> Sequence[Any]:
        wanted = list(map(graph.is_wanted, self.edges))
        found, self._freed = passes.backward(self._template, self._saved, self._calls, gradients, wanted)
        reports.replays["backward"] += 1
        return found

    def release(self) -> None:
        self._released = self._freed.nodes
        for position in self._freed.storages:
            self._saved[position] = self._originals[position] = _FREED
        for position in self._freed.calls:
            self._calls[position] = None

    def unfold(self) -> None:
        with _unfolding:
            fronts = {at: front for at, held in self._fronts.items() if isinstance(front := held(), _Front)}
            if not fronts:  # another thread came first
                return
            saved = [
                Substitute(storage, storage.version - original.version + version, shift)
                for storage, original, version, shift in zip(
                    self._saved, self._originals, self._versions, self._template.shifts
                )
            ]
            ends = [edge.place for edge in self.edges if edge]
            nodes = self._template.instance(ends, saved, self.sequence, dict(fronts), self._sources, self._calls)
            for front in fronts.values():
                del front.folded
        self._template.note_unfolding()
        for position in self._released:
            nodes[position].release()
        for running in mode.passes:
            running.admit(nodes)


class _Front(Node):
    folded: Folded
    edges: list[Edge | None]

    def __init__(self) -> None:
        self.watchers = None

    def unfold(self) -> None:
        self.folded.unfold()

    def apply(self, gradients: list[Tensor | None]) -> Sequence[Any]:
        if self.folded.may_replay(gradients):
            return gradients
        self.unfold()
        return self.apply(gradients)

    def watched(self) -> Watchers:
        self.unfold()
        return self.watched()

    @property
    def next_functions(self) -> tuple[tuple[Node | None, int], ...]:
        self.unfold()
        return self.next_functions


@functools.cache
def _front_type(name: str) -> type[_Front]:
    return type(name, (_Front,), {})
