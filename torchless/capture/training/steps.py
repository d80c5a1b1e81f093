"""Follows a call that runs `backward` or an optimizer's step, and cuts its tape into stages.

Between two stages a replay sets the `.grad`s that have changed, and may call an optimizer or a schedule as Python. Step
counts, rates and all their other state thus stay exact, and no guard has to cover them.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torchless.capture import custom_kernels
from torchless.capture.dataflow.flow import Flow
from torchless.capture.guards import ambient
from torchless.capture.guards.reach import Reach, grad_of, is_plain_leaf
from torchless.capture.guards.trace import RUNS_BACKWARD, Tracer
from torchless.capture.recorder import READS, Recorder
from torchless.capture.reports import Declined, Reason
from torchless.capture.results import Results
from torchless.capture.tape import Slot
from torchless.capture.training import schedules
from torchless.core.autograd import graph, nodes
from torchless.core.autograd.nodes import Leaf, Node
from torchless.core.dispatch.state import intercepts
from torchless.core.forms import torch_function
from torchless.core.lazy import fusion, observing
from torchless.core.tensor import Tensor
from torchless.core.tensor.storage import Storage

_WORTH_A_CUT = 1 << 20  # bytes of old gradients, which are let go of before backward makes new ones
_version_of = operator.attrgetter("version")


class Cut(NamedTuple):
    """The end of a stage. Objects are named by their places among the guard's values and the results."""

    entries: int  # how many of the tape's come before it
    objects: int  # how many of the results' have to exist by then
    storages: int  # the same for their storages
    writes: dict[Slot, int]  # by how much the stage raises each version
    grads: list[tuple[int, int]]  # each tensor with its new `.grad`
    rerun: tuple[Callable[[Any], Any], int] | None = None  # a method, and its object


class Steps:
    def __init__(self, tracer: Tracer, recorder: Recorder, flow: Flow, on_fallible_step: Callable[..., None]) -> None:
        self.cuts: list[Cut] = []
        self.schedules: list[int] = []  # the places of those that are rerun
        self.since = nodes.sequence_now()
        self._tracer, self._recorder, self._on_fallible_step = tracer, recorder, on_fallible_step
        self._flow = flow
        self._settings = ambient.settings_in_force()
        self._reach: Reach | None = None
        self._holders: list[int] = []
        self._published: list[tuple[Tensor, tuple[Any, ...]]] = []
        self._is_fallible = False  # the stage so far

    def record(self, reach: Reach, results: Results) -> None:
        """Without this it only rehearses. The recorder has been given its inputs."""
        self._reach, self._results, self.since = reach, results, nodes.sequence_now()  # a guard may renew views
        self._holders = reach.tensors if reach.covers_grads else []
        self.first_grads = self._grads = [grad_of(reach.values[place]) for place in self._holders]
        self._storages: list[Storage] = [reach.values[place] for place in reach.storages]
        self._versions = list(map(_version_of, self._storages))

    def holders(self) -> list[Tensor]:
        """The tensors that `first_grads` belong to."""
        return [self._reach.values[place] for place in self._holders] if self._reach else []

    def effects(self) -> tuple[int, ...]:
        return len(self._recorder.entries), len(self.cuts), *map(id, map(grad_of, self.holders()))

    def before_fallible_step(self, *errors: type) -> None:
        """An error must find the `.grad`s as the Python would have left them."""
        self._on_fallible_step(*errors)
        self._publish_changes(0)
        self._is_fallible = True

    def before_backward(self, roots: Iterable[Node], accumulates: bool) -> None:
        self._tracer.trace.computed_names.update(RUNS_BACKWARD, ["grad"] * accumulates)
        seen = set(unvisited := list(roots))
        while unvisited:
            node = unvisited.pop()
            if type(node) is Leaf and not is_plain_leaf(node.variable):
                return self._recorder.refuse("runs a backward pass to a tensor that has hooks")
            if type(node) is not Leaf and node.sequence <= self.since:
                return self._recorder.refuse("runs a backward pass through steps from before the call")
            unvisited += (found := {edge.node for edge in node.edges if edge is not None} - seen)
            seen |= found
        self._publish_changes(_WORTH_A_CUT)

    def rerun(self, method: Callable[[Any], Any], owner: Any, written: list[Tensor] | None) -> bool:
        """See `observing.Observer`."""
        if written is None:
            obstacle = schedules.obstacle(owner, self._reach, self._tracer.trace)
        else:
            self._tracer.trace.computed_names.add("grad")
            obstacle = self._optimizer_obstacle(written)
        if self._has_own_settings(1):  # it sets its own grad mode
            obstacle = "steps an optimizer or a schedule under autocast, a mode or settings of its own"
        if obstacle is None and self._reach is not None and id(owner) not in self._reach.places:
            obstacle = "steps an optimizer or a schedule that it has just made"
        if obstacle is not None:
            self._recorder.refuse(obstacle)
            return False
        self._on_fallible_step(ValueError)
        if self._reach is not None:
            self._recorder.finish_pending()
            place = self._reach.places[id(owner)]
            self.schedules += [place] * (written is None)
            self._try_cut((method, place))
        if self._recorder.refusal is not None:
            return False
        try:
            with self._tracer.paused(), observing.paused():
                method(owner)
        except BaseException:
            self._recorder.refuse("meets an error in an optimizer or a schedule")
            raise
        if self._reach is not None:
            self._recorder.written.update(self._writes())
        return True

    def _has_own_settings(self, first: int) -> bool:
        """Whether Python that a replay calls here would find other settings, among those from this position on."""
        with self._tracer.paused():
            is_intercepted = ambient.interceptors() or ambient.obstacle()
        return bool(is_intercepted) or ambient.settings_in_force()[first:] != self._settings[first:]

    def run_kernel(self, kernel: Callable[..., Any], fake: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._has_own_settings(2):  # neither grad mode nor inference mode changes its values
            return NotImplemented
        with self._tracer.paused():
            return custom_kernels.recorded(self._recorder, kernel, fake, args, kwargs)

    def read(self, read: Callable[[Tensor], Any], tensor: Tensor) -> Any:
        """For a step that returns `loss.item()`. Only a recording finds out where the value goes."""
        if intercepts(tensor) or type(tensor._storage) is not Storage or not tensor._layout.backend:
            return NotImplemented
        if (frame := self._tracer.reader(read.__name__)) is None:
            return NotImplemented
        if is_recorded := self._reach is not None and self._flow.is_reading(frame, read.__name__):
            self.before_fallible_step()
            try:
                alias = graph.alias(fusion.stored(tensor))
                place = self._results.add_call(read, [self._results.add(alias)])
                self._track(alias._storage)
                self._cut(None)
            except Declined:
                return NotImplemented
        elif self._reach is not None:
            return NotImplemented
        with observing.paused():
            value = read(tensor)
        if is_recorded:
            self._flow.read(frame, value, place, self._tracer.here(READS))
        return value

    def _optimizer_obstacle(self, params: list[Tensor]) -> str | None:
        tensors = [*params, *(grad for grad in map(grad_of, params) if grad is not None)]
        if any(torch_function.overrides(type(each)) or type(each._storage) is not Storage for each in tensors):
            return "steps an optimizer whose tensors are sparse, or of a class with ops of its own"
        if self._reach is not None and self._reach.covers_grads and not self._reach.places.keys() >= {*map(id, params)}:
            return "steps an optimizer whose parameters no guard covers"
        return None

    def finish(self) -> None:
        """Raises `Declined`."""
        self._cut(None)
        if any(_state(tensor) != state for tensor, state in self._published):
            raise Declined(Reason("changes the shape, memory or history of a .grad"))

    def _changes(self) -> list[tuple[int, Tensor | None]]:
        """Each new `.grad`, with its position among the holders."""
        grads = enumerate(map(grad_of, self.holders()))
        return [(at, grad) for at, grad in grads if grad is not self._grads[at]]

    def _publish_changes(self, fewest_bytes: int) -> None:
        if not (changes := self._changes()):
            return
        if not self._is_fallible and all(grad is None for _, grad in changes):  # as if `zero_grad` had come first
            last = self.cuts[-1] if self.cuts else Cut(0, 0, 0, {}, [])
            grads = self._publish(changes)
            self.cuts.append(Cut(last.entries, self._results.count, last.storages, {}, grads))
        elif sum(old._layout.nbytes for at, _ in changes if (old := self._grads[at]) is not None) >= fewest_bytes:
            self._try_cut(None)

    def _try_cut(self, rerun: Any) -> None:
        try:
            self._cut(rerun)
        except Declined as refusal:
            self._recorder.refuse(refusal.reason.text)

    def _cut(self, rerun: Any) -> None:
        recorder, results = self._recorder, self._results
        writes = self._writes()
        grads = self._publish(self._changes())
        self.cuts.append(Cut(len(recorder.entries), results.count, len(results.slots), writes, grads, rerun))
        self._is_fallible = False

    def _publish(self, changes: list[tuple[int, Tensor | None]]) -> list[tuple[int, int]]:
        self._grads, pairs = self._grads.copy(), []
        for at, grad in changes:
            self._grads[at] = grad
            if grad is not None and grad._history is not None:
                raise Declined(Reason("leaves a .grad that requires a gradient"))
            pairs.append((self._holders[at], self._results.add(grad)))
            if grad is None:
                continue
            self._published.append((grad, _state(grad)))
            self._track(grad._storage)
        return pairs

    def _track(self, storage: Storage) -> None:
        """Of a storage that a replay is about to show to Python."""
        if self._recorder.made(storage):
            self._recorder.publish(storage)
            self._storages.append(storage)
            self._versions.append(storage.version)

    def _writes(self) -> dict[Slot, int]:
        """Since this was last asked."""
        before, self._versions = self._versions, list(map(_version_of, self._storages))
        counts = zip(self._storages, map(operator.sub, self._versions, before))
        return {self._recorder.slot(storage): count for storage, count in counts if count}


def _state(tensor: Tensor) -> tuple[Any, ...]:
    return tensor._layout, tensor._offset, tensor._storage, tensor._history, *getattr(tensor, "__dict__", ())
