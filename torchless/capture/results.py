"""Makes a recorded call's result again, around the storages that a replay has filled."""

import collections
import functools
import gc
import types
from collections.abc import Callable, Sequence
from typing import Any

from torchless.capture.guards import object_kinds
from torchless.capture.guards.checks import Values, picker
from torchless.capture.guards.reach import Reach
from torchless.capture.recorder import Recorder
from torchless.capture.reports import Declined, Reason
from torchless.capture.tape import Slot
from torchless.core.autograd import graph
from torchless.core.lazy import fusion
from torchless.core.tensor import Tensor, wrap
from torchless.core.tensor.pinned_memory import is_pinned
from torchless.core.tensor.storage import Storage

_FUNCTION_FIELDS = ("__defaults__", "__kwdefaults__", "__qualname__", "__module__", "__doc__", "__annotations__")

Maker = Callable[[Values, Sequence[Storage]], Any]
"""Makes one object from the guard's values and the objects made so far, and from the given and the new storages."""


class Results:
    """Made while the recorder still runs, since it finishes the result's deferred work."""

    def __init__(self, reach: Reach, recorder: Recorder) -> None:
        self.slots: dict[Slot, int] = {}  # of the new storages, with their positions
        self.viewed: set[Slot] = set()  # given storages, of which the result has new views
        self.saved: set[Slot] = set()  # given storages that backward needs
        self.reused: set[int] = set()  # the places of the guard's values that it holds
        self.tensors: dict[int, Tensor] = {}  # the new ones, by place. Emptied by `seal`
        self._reach, self._recorder, self._count = reach, recorder, len(reach.values)
        self._places: dict[int, int | None] = {}
        self._makers: list[Maker] = []
        self._states: list[tuple[int, bool]] = []
        self._added: list[Any] = []  # which keeps their identities

    def seal(self) -> None:
        """Let go of the recorded call's objects."""
        del self._reach, self._recorder, self._places, self._added, self.tensors

    @property
    def count(self) -> int:
        """Of the new objects so far."""
        return len(self._makers)

    def maker(self, objects: slice, slots: slice) -> Callable[[Values, Sequence[Storage]], None]:
        """A function that appends a run of the new objects to the values. Those before them must be there."""
        makers = self._makers[objects]
        states = list(enumerate(self._states, len(self._recorder.given)))[slots]

        def make(values: Values, storages: Sequence[Storage]) -> None:
            for position, state in states:
                storage = storages[position]
                storage.version, storage.inference = state
            for maker in makers:
                values.append(maker(values, storages))

        return make

    def _is_new(self, storage: Storage) -> bool:
        return (slot := self._recorder.known(storage)) is not None and slot.is_made

    def keep(self, storage: Storage) -> int:
        """Keep a storage for backward. Returns its index among the given storages, followed by the new ones."""
        if self._is_new(storage):
            return self.position_of(storage)
        if id(storage) not in self._reach.places:
            raise Declined(Reason("saves a tensor that no guard covers"))
        self.saved.add(slot := self._recorder.slot(storage))
        return self._positions[slot]

    @functools.cached_property
    def _positions(self) -> dict[Slot, int]:
        return {slot: position for position, slot in enumerate(self._recorder.given)}

    def position_of(self, storage: Storage) -> int:
        """A storage's index among the given storages and the new ones, to which it is added if need be."""
        if storage.pending is not None:
            fusion.materialise(storage)
        if storage.exposed or is_pinned(storage) or storage.is_fixed or type(storage) is not Storage:
            raise Declined(Reason("returns a tensor whose memory is shared, pinned or resized"))
        if (slot := self._recorder.slot(storage)) not in self.slots:
            self.slots[slot] = len(self.slots)
            self._states.append((storage.version, storage.inference))
        return len(self._recorder.given) + self.slots[slot]

    def add(self, value: Any) -> int:
        """Have replays make an object. Returns its place."""
        if (place := self._reach.places.get(id(value))) is not None:
            self.reused.add(place)
            return place
        if id(value) not in self._places:
            self._places[id(value)] = None
            self._added.append(value)
            maker = self._maker(value)
            self._places[id(value)] = self._count + len(self._makers)
            self._makers.append(maker)
            if isinstance(value, Tensor):
                self.tensors[self._count + len(self._makers) - 1] = value
        if (place := self._places[id(value)]) is None:
            raise Declined(Reason("returns an object that holds itself"))
        return place

    def add_call(self, function: Callable[..., Any], places: Sequence[int]) -> int:
        """Have replays call a function on the objects at these places. Returns its result's place."""
        pick = picker(places)
        self._makers.append(lambda values, storages: function(*pick(values)))
        return self._count + len(self._makers) - 1

    def add_container(self, container: Any, places: Sequence[int]) -> int:
        """A new tuple, list or dictionary, whose values are at these places."""
        if (place := self._places.get(id(container))) is None:
            kind, keys = type(container), list(container) if type(container) is dict else None
            place = self.add_call(lambda *parts: kind(parts if keys is None else zip(keys, parts)), places)
            self._places[id(container)] = place
        return place

    def _maker(self, value: Any) -> Maker:
        kind = type(value)
        if object_kinds.is_constant(value) or id(value) in self._reach.constants:
            return lambda values, storages: value
        if id(value) in self._reach.unplaced:
            raise Declined(Reason("returns a module's own dictionary of hooks or members"))
        if (make_callable := self._callable(value)) is not None:
            return make_callable
        anatomy = object_kinds.anatomy_of(kind)
        if anatomy is None or not anatomy.is_rebuildable or object_kinds.is_known_by_identity(kind):
            raise Declined(Reason(f"returns a new {kind.__name__}, which only its own code can make"))
        core = self._tensor(value) if isinstance(value, Tensor) else self._container(value, anatomy.container)
        table = anatomy.attributes(value) if anatomy.attributes else {}
        slots = [slot for slot in anatomy.slots if object_kinds.slot_value(slot, value) is not object_kinds.MISSING]
        if not table and not slots:
            return core
        names, attributes = list(table), anatomy.attributes
        pick_attributes, pick_slots = self._picker(table.values()), self._picker(slot.__get__(value) for slot in slots)

        def make(values: Values, storages: Sequence[Storage]) -> Any:
            made = core(values, storages)
            if attributes:
                attributes(made).update(zip(names, pick_attributes(values)))
            for slot, held in zip(slots, pick_slots(values)):
                slot.__set__(made, held)
            return made

        return make

    def _callable(self, value: Any) -> Maker | None:
        """For a method, a partial application or a closure that has no attributes of its own."""
        kind = type(value)
        if kind is types.MethodType:
            return self._called(kind, value.__func__, value.__self__)
        if kind is types.CellType:
            return self._called(kind, *gc.get_referents(value))
        if kind is functools.partial and not vars(value):
            return self._called(_partial, value.func, value.args, value.keywords)
        if kind is types.FunctionType and not vars(value) and value.__name__ == value.__code__.co_name:
            fields = (getattr(value, name) for name in _FUNCTION_FIELDS)
            make = functools.partial(_function, value.__code__, value.__globals__)
            return self._called(make, value.__closure__, *fields)
        return None

    def _called(self, make: Callable[..., Any], *parts: Any) -> Maker:
        pick = self._picker(parts)
        return lambda values, storages: make(*pick(values))

    def _picker(self, parts: Any) -> Callable[[Values], Sequence[Any]]:
        return picker([self.add(part) for part in list(parts)])

    def _container(self, value: Any, container: Any) -> Maker:
        kind = type(value)
        if container is None:
            new = functools.partial(object_kinds.native_base(kind).__new__, kind)
            return lambda values, storages: new()
        if container in (list, tuple):
            pick = self._picker(container.__iter__(value))
            if container is tuple:
                return lambda values, storages: tuple.__new__(kind, pick(values))
            return lambda values, storages: _filled_list(kind, pick(values))
        pick_keys, pick = self._picker(container.keys(value)), self._picker(container.values(value))

        def make(values: Values, storages: Sequence[Storage]) -> Any:
            made = container.__new__(kind)
            collections.deque(map(functools.partial(container.__setitem__, made), pick_keys(values), pick(values)), 0)
            return made

        return make

    def _tensor(self, tensor: Tensor) -> Maker:
        kind, layout, offset, counts_writes = type(tensor), tensor._layout, tensor._offset, tensor._counts_writes
        if hasattr(tensor, "_attached") and tensor._attached.grad is not None:
            raise Declined(Reason("returns a new tensor that has a .grad"))
        if is_new := self._is_new(tensor._storage):
            position = self.position_of(tensor._storage)
        elif (position := self._reach.places.get(id(tensor._storage), -1)) < 0:
            raise Declined(Reason("returns a tensor that no guard covers"))
        else:
            self.viewed.add(self._recorder.slot(tensor._storage))
        base = None if tensor._base is None else self._base_place(tensor._base)
        is_cut_off = graph.is_cut_off(tensor)

        def make(values: Values, storages: Sequence[Storage]) -> Tensor:
            made = wrap((storages if is_new else values)[position], layout, offset, kind)
            made._counts_writes = counts_writes
            if base is not None:
                made._base = values[base] if values[base]._base is None else values[base]._base
                made._viewed_at = None if is_cut_off else made._storage.version
            return made

        return make

    def _base_place(self, base: Tensor) -> int:
        """The place of a view's base, or of an input that is a view of the same base."""
        reach = self._reach
        views = (tensor for tensor in map(reach.values.__getitem__, reach.tensors) if tensor._base is base)
        return self.add(base if id(base) in reach.places else next(views, base))


def _partial(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return functools.partial(function, *args, **keywords)


def _function(code: types.CodeType, scope: dict[str, Any], closure: Any, *fields: Any) -> types.FunctionType:
    made = types.FunctionType(code, scope, closure=closure)
    for name, value in zip(_FUNCTION_FIELDS, fields):
        setattr(made, name, value)
    return made


def _filled_list(kind: type[list[Any]], items: Sequence[Any]) -> list[Any]:
    made = list.__new__(kind)
    list.extend(made, items)
    return made
