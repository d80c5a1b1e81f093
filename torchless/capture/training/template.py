"""The part of the autograd graph that a recorded call made, kept without its tensors."""

import collections
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torchless.capture import room
from torchless.capture.guards.reach import Reach
from torchless.capture.reports import Declined, Reason
from torchless.capture.results import Results
from torchless.capture.training.graph_copy import GraphCopy, Substitute
from torchless.core.autograd import graph
from torchless.core.autograd.nodes import Node, Place
from torchless.core.tensor import Tensor
from torchless.core.tensor.layout import Layout
from torchless.core.tensor.storage import Storage

_FEWEST_UNFOLDINGS = 4


class Exit(NamedTuple):
    """An output of one of the graph's nodes, which a result has as its history."""

    node: int
    output: int
    layout: Layout


class Template:
    def __init__(self, made: Results, reach: Reach, since: float, new_site: Callable[[Any], Any]) -> None:
        """Adds to `made` what backward needs. `new_site` gives a `sites.Site`."""
        results = dict(made.tensors)
        tracked = ((place, tensor) for place, tensor in results.items() if tensor._history)
        histories = {place: history for place, tensor in tracked if (history := graph.history_of(tensor))}
        if any(history.node is None for history in histories.values()):
            raise Declined(Reason("returns a new tensor that requires a gradient"))
        inputs = _inputs_by_edge(reach)
        ends = {end: (Node("input", ()), 0) for end in inputs}
        blanks: dict[Storage, Substitute] = {}
        self.sources: set[int] = set()  # the places of the inputs that are saved themselves, whose `.data` may be set

        def place_of(source: Callable[[], Tensor | None]) -> int | None:
            if (place := reach.places.get(id(source()))) is not None:
                self.sources.add(place)
            return place

        self.calls: list[int] = []  # the places of what its checkpoints run again

        def number_of(call: Any) -> int:
            self.calls.append(made.add(call))
            return len(self.calls) - 1

        copy = GraphCopy(
            ends, lambda storage: blanks.setdefault(storage, Substitute(Storage(None, 0))), since, place_of, number_of
        )
        roots = copy.of([history.node for history in histories.values() if history.node])
        if any(tensor._history is not None for place, tensor in made.tensors.items() if place not in results):
            raise Declined(Reason("gives a checkpoint a tensor with a history, and not as a positional argument"))
        self.checkpoint_code = [member for cls in copy.classes for member in vars(cls).values() if callable(member)]
        self.checkpoint_code += copy.classes
        self.new_site, self.site = new_site, None  # for a backward pass that runs the program's Python
        self.nodes = sorted(copy.nodes.values(), key=lambda node: node.sequence)
        reached = sorted(copy.reached, key=lambda end: end[0].sequence)
        self.inputs, self._ends = [inputs[end] for end in reached], [ends[end] for end in reached]
        # A replayed backward pass has all its gradients at once, while an eager one lets go of each when it is added.
        needs: collections.Counter[Any] = collections.Counter()
        for layout in (reach.values[place]._layout for place in self.inputs):
            needs[layout.backend] += 2 * layout.nbytes  # as much again for its temporaries
        self.needs = needs if needs.total() > 2 * room.NEGLIGIBLE_BYTES else None
        rank = {node: at for at, node in enumerate(self.nodes)}
        self.histories = {
            place: Exit(rank[root], history.output, results[place]._layout)
            for (place, history), root in zip(histories.items(), roots)
        }
        self.exits = list({each[:2]: each for each in self.histories.values()}.values())
        self.saved = list(map(made.keep, blanks))
        self.shifts = [0] * len(blanks)
        self._blanks = [blank.storage for blank in blanks.values()]
        self.passes: dict[Hashable, Any] = {}  # the recorded backward passes
        self.uses, self.unfoldings = 0, -_FEWEST_UNFOLDINGS if self.calls else 0  # those are traced and recorded first
        self.refusal: str | None = None

    def sequence_of(self, position: int, first: float) -> float:
        """All of a copy's nodes fit between two numbers of the ordinary sequence."""
        return first + (position + 1) / (len(self.nodes) + 1)

    def instance(
        self,
        ends: Sequence[Place],
        saved: Sequence[Substitute],
        first: float,
        reused: dict[int, Node],
        sources: dict[int, Any],
        calls: Sequence[Any],
    ) -> list[Node]:
        """A graph like the recorded one. The nodes in `reused` turn into those at their positions.

        `sources` has weak references to the inputs, by place.
        """
        substitute = dict(zip(self._blanks, saved)).__getitem__
        copy = GraphCopy(dict(zip(self._ends, ends)), substitute, -math.inf, sources.get, calls.__getitem__)
        copy.nodes |= {self.nodes[position]: node for position, node in reused.items()}
        nodes = copy.of(self.nodes)
        for position, node in enumerate(nodes):
            node.sequence = self.sequence_of(position, first)
        return nodes

    def note_unfolding(self) -> None:
        self.unfoldings += 1
        if self.unfoldings >= max(_FEWEST_UNFOLDINGS, self.uses // 2):
            self.refusal = "needs its backward pass step by step, for hooks, a second derivative or lack of memory"


def _inputs_by_edge(reach: Reach) -> dict[Place, int]:
    inputs: dict[Place, int] = {}
    for place in reach.tensors:
        if (edge := graph.edge_to(reach.values[place])) and inputs.setdefault(edge.place, place) != place:
            raise Declined(reach.reason(place, "uses {}, which has the same history as another tensor"))
    return inputs
