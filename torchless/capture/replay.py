"""Records one call under its guard, and replays it."""

import collections
import contextlib
import gc
import itertools
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torchless.capture import room, tape
from torchless.capture.dataflow.flow import Flow
from torchless.capture.dataflow.frames import ask_for_instruction_events
from torchless.capture.dataflow.numbers import Numbers
from torchless.capture.guards import ambient, checks
from torchless.capture.guards.checks import Values
from torchless.capture.guards.interpreter import RACES
from torchless.capture.guards.reach import Reach, grad_of, spelled
from torchless.capture.guards.trace import Trace, Tracer
from torchless.capture.recorder import UNCOVERED, Recorder, Rehearsal
from torchless.capture.reports import Declined, Reason
from torchless.capture.results import Results
from torchless.capture.stages import Stages
from torchless.capture.tape import Slot
from torchless.capture.training import schedules
from torchless.capture.training.folded import Folded
from torchless.capture.training.steps import Steps
from torchless.capture.training.template import Template
from torchless.core.autograd import graph
from torchless.core.lazy import fusion
from torchless.core.primitives.index_errors import DeviceIndexError
from torchless.core.tensor import Tensor, wrap
from torchless.core.tensor.layout import packed
from torchless.core.tensor.storage import Storage
from torchless.errors import OutOfMemoryError
from torchless.mappings.kernels.common.copy_loops import store

MISSED: Any = object()
_ALIGNMENT = 64  # bytes: a plan may assume an offset's alignment
_LARGEST_MOVED = 4 << 20
SEES_STORAGES = frozenset(
    """as_strided as_strided_ as_strided_copy as_strided_scatter storage_offset untyped_storage storage _typed_storage
    set_ resize_ resize_as_ is_set_to _base _offset _storage""".split()
)
_offset_of = operator.attrgetter("_offset")


class Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def roots(self, free: Sequence[int] = ()) -> tuple[Any, ...]:
        """`free` has the positions of numbers that the guard is not to see, among arguments, keywords and values."""
        args: Sequence[Any]
        function, args, kwargs = self
        if free:
            flat = [*args, *kwargs, *kwargs.values()]
            for at in free:
                flat[at] = None
            args, kwargs = flat[: len(args)], kwargs and dict(zip(kwargs, flat[len(args) + len(kwargs) :]))
        # A guard compares a list's items natively, and a tuple of constants in Python.
        return function, args, kwargs, [*ambient.settings_in_force()], ambient.interceptors()

    def numbers(self, free: Sequence[int]) -> list[Any]:
        flat = (*self.args, *self.kwargs, *self.kwargs.values())
        return [flat[at] for at in free]


_ROOT_NAMES = ("the function", "args", "kwargs", "a global setting", "a mode")


class _Movable(NamedTuple):
    """A small read-only argument whose offset may change, like `timesteps[i]`. A replay then copies it."""

    tensor: int  # its place among the guard's values
    position: int  # of its storage, among those that the program is given
    offset: int


class Replay:
    def __init__(
        self,
        reach: Reach,
        recorder: Recorder,
        results: Results,
        steps: Steps,
        numbers: Numbers,
        template: Template | None,
        place: int,
    ) -> None:
        """`place` is that of the call's result."""
        self.guard, self._place, values = reach.guard, place, reach.values
        self._template, self._schedules, self._lock = template, steps.schedules, threading.Lock()
        self._numbers = numbers
        self.recorded_launches = len(recorder.entries)
        self._storages = checks.picker(reach.storages)
        used = set(itertools.chain.from_iterable(entry.slots for entry in recorder.entries)) | results.saved
        shifts = self._find_movable(reach, recorder, used, results.viewed)
        settled = set(recorder.given) if not SEES_STORAGES.isdisjoint(reach.names) else used | results.viewed
        settled -= shifts.keys()
        for place in reach.tensors:
            if recorder.known(values[place]._storage) in settled:
                reach.require_slots(place, "_offset")
        for place in reach.storages:
            if recorder.known(values[place]) in settled:
                reach.require_slots(place, "nbytes")
        entries = tape.shifted(recorder.entries, {slot: shift for slot, shift in shifts.items() if shift})
        needed = used | recorder.written | results.viewed | {slot for cut in steps.cuts for slot in cut.writes}
        unneeded = _unneeded_grads(reach, recorder, results, steps, needed) if len(steps.cuts) > 1 else {}
        plan = Stages(entries, recorder.given, results, steps.cuts, unneeded)
        self._stages, self._blanks, self.programs = plan.stages, plan.blanks, plan.programs
        # Only a first program that lacks memory can leave the call to its Python.
        needs = sum((program.needs for program in plan.programs), collections.Counter[Any]())
        has_later = any(stage.program for stage in plan.stages[1:])
        self._needs = needs if has_later and needs.total() > room.NEGLIGIBLE_BYTES else None
        if template is not None:
            slots = [*recorder.given, *results.slots]
            template.shifts = [shifts.get(slots[at], 0) * self._itemsizes.get(slots[at], 0) for at in template.saved]
            self._saved = checks.picker(template.saved)
        results.seal()

    @property
    def refusal(self) -> str | None:
        """Why replaying has turned out not to pay."""
        return self._template.refusal if self._template else None

    def _find_movable(self, reach: Reach, recorder: Recorder, used: set[Slot], viewed: set[Slot]) -> dict[Slot, int]:
        """Find the `_Movable` arguments. Returns the recorded offset of each, at which its copy will begin."""
        views: dict[Slot, list[int]] = {slot: [] for slot in recorder.given}
        for place in reach.tensors:
            views[recorder.slot(reach.values[place]._storage)].append(place)
        shifts, self._movable, self._itemsizes = {}, [], {}
        fixed = recorder.written | viewed
        if any(slot.is_exposed for slot in recorder.written):  # which may share its memory with any other that is
            fixed |= {slot for slot in recorder.given if slot.is_exposed}
        for position, (slot, places) in enumerate(views.items() if SEES_STORAGES.isdisjoint(reach.names) else ()):
            tensor = reach.values[places[0]]
            itemsize = tensor._layout.dtype.itemsize
            if len(places) > 1 or slot not in used or slot in fixed or slot.itemsizes not in (0, itemsize):
                continue
            offset = tensor._offset % (_ALIGNMENT // itemsize)
            if tensor._layout.nbytes <= _LARGEST_MOVED and places[0] < self.guard.arguments:
                shifts[slot], self._itemsizes[slot] = tensor._offset - offset, itemsize
                self._movable.append(_Movable(places[0], position, offset))
        self._movable_tensors = checks.picker([each.tensor for each in self._movable])
        self._offsets = [each.offset for each in self._movable]
        return shifts

    def run(self, roots: Sequence[Any], free: Sequence[Any]) -> Any:
        """The call's result, or `MISSED` if its Python has to run. `free` has the arguments that may vary."""
        if (numbers := self._numbers.of_call(free)) is None:
            return MISSED
        if (values := self.guard.values(roots)) is None or (self._needs and not room.can_spare(self._needs)):
            return MISSED
        if not all(schedules.is_contained(values[place]) for place in self._schedules):
            return MISSED
        if not self._lock.acquire(False):  # runs share their programs' arguments and temporaries
            return MISSED
        try:
            return self._run(values) if self._numbers.prepare(numbers) else MISSED
        finally:
            self._lock.release()

    def _run(self, values: Values) -> Any:
        table: list[Any] = [*self._storages(values), *self._blanks]
        originals, first = {}, self._stages[0]
        for stage in self._stages:
            for position, count in stage.writes:
                table[position].version += count
            try:
                if stage is first and list(map(_offset_of, self._movable_tensors(values))) != self._offsets:
                    originals = self._copy_moved(values, table)
                if (program := stage.program) is not None:
                    collections.deque(map(table.__setitem__, stage.outputs, program.run(stage.inputs(table))), 0)
            except Exception:
                if stage is not first or (stage.program and stage.program.has_started and stage.program.has_effects):
                    raise
                for position, count in stage.writes:
                    table[position].version -= count
                return MISSED  # the Python meets the error itself, inside its own handlers
            stage.finish(values, table)
        if (template := self._template) is not None:
            saved = list(self._saved(table))
            Folded(template, values, saved, list(map(originals.get, template.saved, saved)))
        return values[self._place]

    def _copy_moved(self, values: Values, table: list[Storage]) -> dict[int, Storage]:
        """Put copies of the arguments that have moved in the table. Returns the originals, by position."""
        originals = {}
        for place, position, offset in self._movable:
            if (tensor := values[place])._offset != offset:
                layout = tensor._layout
                run = packed((layout.span,), layout.dtype, layout.device)
                originals[position] = table[position]
                table[position] = copy = Storage(layout.backend, layout.nbytes + offset * layout.dtype.itemsize)
                fusion.launch(store, [wrap(copy, run, offset)], wrap(tensor._storage, run, tensor._offset), batch=1)
        return originals

    def change(self, roots: Sequence[Any]) -> str:
        place = self.guard.mismatch(roots)
        return "another thread was replaying it" if place is None else f"{spelled(self.guard.path(place))} has changed"


def _unneeded_grads(
    reach: Reach, recorder: Recorder, results: Results, steps: Steps, needed: set[Slot]
) -> dict[int, tuple[list[int], Slot]]:
    """By its holder's place, each old `.grad` that a replay has no use for, with all its places and its slot."""
    places = collections.defaultdict(list)
    for place, value in enumerate(reach.values):
        places[id(value)].append(place)
    found: dict[int, tuple[list[int], Slot]] = {}
    for holder, grad in zip(reach.tensors, steps.first_grads):
        if grad is None or grad._history is not None or (slot := recorder.known(grad._storage)) in needed:
            continue
        if slot is not None and len(own := [*places[id(grad)], *places[id(grad._storage)]]) == 2:
            found |= {holder: (own, slot)} if results.reused.isdisjoint(own) else {}
    return found


class Attempt:
    """Runs a call's Python under a trace. With an earlier trace that covers this one, the call is also recorded.

    Afterwards there is a `replay`, or a `reason` why there can be none, or only the `trace`, for the next attempt.
    """

    def __init__(
        self, call: Call, free: Sequence[int], earlier: Trace | None, most_values: int, new_site: Callable[[Any], Any]
    ) -> None:
        """Raises `Declined` if no guard can cover what `earlier` saw."""
        self.replay: Replay | None = None
        self.reason: Reason | None = None
        self.is_recording, self._new_site = earlier is not None, new_site
        self._call, self._earlier, self._reach = call, earlier, None
        self._recorder = (Rehearsal if earlier is None else Recorder)(self._refused)
        self._tracer = Tracer(self._recorder.refuse)
        self.trace = self._tracer.trace
        self._may_catch = self._is_fallible = False
        self.pinned: set[int] = set()  # of the free numbers' positions: the Python may depend on their values
        self.tested: set[int] = set()  # and those that it compares or branches on
        self._free, self._flow = free, Flow(self._recorder, call, free, earlier.readers if earlier else set())
        self._follows_values = bool(free or (earlier and earlier.readers))
        self._steps = self._recorder.steps = Steps(self._tracer, self._recorder, self._flow, self._note_handlers)
        self._tracer.effects = self._steps.effects
        if earlier is not None:
            try:
                self._reach = Reach(earlier, dict(zip(_ROOT_NAMES, call.roots(free))), most_values)
            except RACES as error:
                raise Declined(Reason(f"uses state that changed while it was read ({error!r})")) from None

    def _refused(self, text: str) -> None:
        self.reason = self._flow.refusal or self._tracer.here(text)
        self._tracer.stop()

    def _note_handlers(self, *errors: type) -> None:
        self._may_catch = self._may_catch or self._tracer.may_catch((DeviceIndexError, OutOfMemoryError, *errors))
        self._is_fallible = True

    def run(self) -> Any:
        try:
            return self._rehearse() if self._reach is None else self._record(self._reach)
        finally:
            self._recorder.steps, self._tracer.effects = None, tuple
            self._flow.close()
            del self._reach, self._call, self._recorder, self._tracer, self._steps, self._flow

    def _rehearse(self) -> Any:
        with self._recorder.running():
            return self._traced()

    def _traced(self) -> Any:
        if not self._follows_values:
            return self._tracer.call(*self._call)
        ask_for_instruction_events()
        self._tracer.wrap_frames(self._flow.entered)
        try:
            self._flow.start()
            return self._tracer.call(*self._call)
        finally:
            self._flow.finish(self._reach is not None and id(locals) in self._reach.constants)
            self.pinned, self.tested = self._flow.pinned, self._flow.tested

    def _record(self, reach: Reach) -> Any:
        recorder, steps, place, template = self._recorder, self._steps, None, None
        storages, tensors = ([reach.values[place] for place in places] for places in (reach.storages, reach.tensors))
        for storage in storages:
            if storage.pending is not None:
                fusion.materialise(storage)
            recorder.give(storage)
        before = list(map(_hidden_state, tensors))
        results = self._flow.results = Results(reach, recorder)
        steps.record(reach, results)
        with recorder.running():
            collected, result = _collected(), self._traced()
            if recorder.refusal == UNCOVERED and _collected() != collected:  # a finalizer may have used that tensor
                self.reason = None
            try:
                if recorder.refusal is None and not self.pinned and self._is_covered(reach):
                    with _grads_set(steps.holders(), steps.first_grads):
                        self._require_unchanged(reach, before)
                    place = self._flow.add_result(result)
                    if any(tensor._history is not None for tensor in results.tensors.values()):
                        template = Template(results, reach, steps.since, self._new_site)
                    steps.finish()
                    self._require_no_skipped_handler()
            except Declined as refusal:
                self.reason = refusal.reason
        if place is not None and self.reason is None and recorder.refusal is None:
            self.replay = Replay(reach, recorder, results, steps, self._flow.numbers, template, place)
        return result

    def _is_covered(self, reach: Reach) -> bool:
        """Code that no guard reaches may have run only by chance, as a finalizer does. If it runs again, it counts."""
        for code in reach.strays:
            if id(code) in self.trace.lines:
                text = f"calls {code.co_qualname}, which it finds where no guard looks"
                raise Declined(Reason(text, code.co_filename, code.co_firstlineno))
        return self._earlier is not None and self._earlier.covers(self.trace)

    def _require_no_skipped_handler(self) -> None:
        """A replay that fails is run again as Python, unless it may have had effects by then."""
        may_catch = self._may_catch or (self._is_fallible and self.trace.exits_may_catch)
        if may_catch and (len(self._steps.cuts) > 1 or tape.has_effects(self._recorder.entries, self._recorder.given)):
            raise Declined(Reason("may catch an error that comes after it has written a tensor or drawn a number"))

    def _require_unchanged(self, reach: Reach, before: Sequence[Any]) -> None:
        roots, values = self._call.roots(self._free), reach.values
        if ambient.obstacle() is not None:
            raise Declined(Reason("enters a mode and does not leave it"))
        if (after := reach.guard.values(roots)) is None:
            changed: Any = [reach.guard.mismatch(roots) or 0]
        else:
            placed = reach.places.values()
            changed = (place for place in placed if place >= len(roots) and after[place] is not values[place])
        others = (place for place, state in zip(reach.tensors, before) if _hidden_state(values[place]) != state)
        if (place := next(itertools.chain(changed, others), None)) is not None:
            raise Declined(reach.reason(place, "changes {}"))
        if reach.has_arrays and any(slot.is_exposed for slot in self._recorder.written):
            raise Declined(Reason("writes to a tensor whose memory an array may share"))


@contextlib.contextmanager
def _grads_set(tensors: Sequence[Tensor], grads: Sequence[Tensor | None]) -> Iterator[None]:
    changed = [(tensor, grad, now) for tensor, grad in zip(tensors, grads) if (now := grad_of(tensor)) is not grad]
    try:
        for tensor, grad, _ in changed:
            tensor._attached.grad = grad
        yield
    finally:
        for tensor, _, now in changed:
            tensor._attached.grad = now


def _collected() -> int:
    return sum(generation["collected"] for generation in gc.get_stats())


def _hidden_state(tensor: Tensor) -> tuple[Any, ...]:
    """What a call can change about a tensor without its guard noticing."""
    history = graph.history_of(tensor)
    return tensor._offset, history and history.node, graph.retains_grad(tensor)
