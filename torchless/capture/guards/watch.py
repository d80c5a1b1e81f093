"""A quick way to pass a guard: its objects are the very ones that passed last time, and none has been changed.

This compares the words in which CPython keeps an object's type and its pointers to others, and a dictionary's version.
It holds no reference, and so keeps nothing alive. That is safe because each object's words come after those that prove
it to be still there, and the comparison ends at the first difference. Any difference leads to the full guard.
"""

import collections
import functools
import itertools
import operator
import sys
import sysconfig
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchless.capture.guards.checks import Guard, Values, picker
from torchless.capture.guards.object_kinds import MISSING
from torchless.core.autograd.graph import requires_grad
from torchless.core.tensor import Tensor
from torchless.core.tensor.storage import Storage
from torchless.engine.backends.cpu.word_compare import Words

_TYPE, _LENGTH, _ITEMS, _VERSION, _MANAGED_DICT = 8, 16, 24, 24, -24  # offsets in an object
_HAS_MANAGED_DICT = 1 << 4
_LONGEST_PAUSE = 64
_flattened = itertools.chain.from_iterable
_base_of = operator.attrgetter("_base")
_TENSOR_LEAVES = operator.attrgetter("_layout", "_offset", "_storage.nbytes")


class Plan(NamedTuple):
    """Which words to compare: for each, an object's place and an offset in it, or in its items if it is a list."""

    places: np.ndarray
    offsets: np.ndarray
    in_items: np.ndarray


@functools.cache
def _storage_offsets() -> list[int]:
    probe, marks = Storage(None, 0), [object(), object(), object()]
    probe.nbytes, probe.exposed, probe.inference = marks  # type: ignore[assignment]
    words = Words(id(probe) + np.arange(0, Storage.__basicsize__, 8)).values.tolist()
    return [_TYPE, *(8 * words.index(id(mark)) for mark in marks)]


def _offsets(kind: type, length: int) -> list[int]:
    if kind is dict or (kind is collections.OrderedDict and not length):
        return [_TYPE, _VERSION]
    if issubclass(kind, Storage):
        return _storage_offsets()
    end = _ITEMS + 8 * length if issubclass(kind, tuple) else kind.__basicsize__
    own = [offset for offset in range(_TYPE, end, 8) if offset != kind.__weakrefoffset__]
    return own + [_MANAGED_DICT] * bool(kind.__flags__ & _HAS_MANAGED_DICT)


def _plan(values: Values, places: Sequence[int]) -> Plan:
    groups: dict[tuple[type, int], list[int]] = collections.defaultdict(list)
    for place in places:
        kind = type(value := values[place])
        sized = kind is collections.OrderedDict or issubclass(kind, (list, tuple))
        groups[
            kind,
            (list if issubclass(kind, list) else tuple if issubclass(kind, tuple) else dict).__len__(value)
            if sized
            else 0,
        ].append(place)
    columns: list[list[np.ndarray]] = [[np.empty(0, np.int64)] for _ in range(3)]
    for (kind, length), members in groups.items():
        own, items = _offsets(kind, length), range(0, 8 * length, 8) if issubclass(kind, list) else ()
        columns[0].append(np.repeat(members, len(own) + len(items)))
        columns[1].append(np.tile([*own, *items], len(members)))
        columns[2].append(np.tile([0] * len(own) + [1] * len(items), len(members)))
    owners, offsets, in_items = map(np.concatenate, columns)
    order = np.argsort(owners, kind="stable")
    return Plan(owners[order], offsets[order], in_items[order].astype(bool))


def _addresses(plan: Plan, identities: np.ndarray) -> np.ndarray:
    starts = identities[plan.places]
    starts[plan.in_items] = Words(starts[plan.in_items] + _ITEMS).values
    return starts + plan.offsets


@functools.cache
def is_available() -> bool:
    """Whether this Python's objects are laid out as is assumed here. Python 3.14 has no versions of dictionaries."""
    if sys.implementation.name != "cpython" or sys.version_info >= (3, 14) or sys.maxsize < 1 << 32:
        return False
    if sysconfig.get_config_var("Py_GIL_DISABLED") or object.__basicsize__ != _LENGTH:
        return False

    class Probe:
        value = 0

    def assign(number: int) -> None:
        probe.value = number

    probe, items, ordered = Probe(), [0, 1], collections.OrderedDict(a=0, b=1)
    changes: list[Callable[[int], Any]] = [assign] * 40  # Python specialises a store that it has run often
    changes += [functools.partial(setattr, probe, "value"), functools.partial(items.__setitem__, 1)]
    changes += [lambda _: ordered.move_to_end("a"), lambda _: setattr(probe, "__dict__", {})]
    for number, change in enumerate(changes, 1):
        values = [probe, vars(probe), items, ordered]
        words = Words(_addresses(_plan(values, range(4)), np.array([*map(id, values)])))
        before = words.unchanged()
        change(number)
        if not words.unchanged() < before == len(words.values):
            return False
    return True


def _reference(value: Any) -> Callable[[], Any]:
    """What cannot be referred to weakly is small: a context variable, a number, or a weak reference."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


class _Snapshot:
    def __init__(self, watch: "Watch", values: Values, identities: np.ndarray) -> None:
        guard = watch.guard
        self.identities, self.is_confirmed = identities, False
        self._entrances = list(map(id, watch.entrances(values)))
        self._inside = frozenset(identities[watch.inside].tolist())
        self._needed = list(map(weakref.ref, watch.needed(values)))
        tensors = watch.tensors(values)
        self._leaves = watch.constants(values), list(map(_TENSOR_LEAVES, tensors))  # so that no address is reused
        views = list(itertools.compress(tensors, map(operator.is_not, map(_base_of, tensors), itertools.repeat(None))))
        facts = [(function, picker(places)(values)) for function, places in guard.unstored_facts]
        self._facts = [
            (function, list(map(_reference, holders)), list(map(function, holders)))
            for function, holders in [*facts, (requires_grad, views)]
        ]
        self._parts = [(read, list(map(_reference, picker(places)(values)))) for read, places in guard.unstored_parts]
        lookups = [each for each in guard.lookups if id(each[0]) in watch.restless]
        self._tables, self._names = [each[0] for each in lookups], [each[1] for each in lookups]
        self._part_identities = list(map(id, self._read_parts()))
        self.steady = [table for key, table in guard.tables.items() if key not in watch.restless]
        versions = np.array([id(table) + _VERSION for table in self.steady], np.int64)
        self.words = Words(np.concatenate([versions, _addresses(watch.plan, identities)]))

    def _read_parts(self) -> list[Any]:
        parts = list(map(dict.get, self._tables, self._names, itertools.repeat(MISSING)))
        for read, holders in self._parts:
            parts += _flattened(map(read, map(operator.call, holders)))
        return parts

    def values(self, watch: "Watch", arguments: Values) -> Values | None:
        """`arguments` have passed their part of the guard. Of the other values only the needed ones are filled in."""
        if list(map(id, watch.entrances(arguments))) != self._entrances:
            return None
        if not self._inside.isdisjoint(map(id, watch.outside(arguments))):
            return None
        needed, parts = list(map(operator.call, self._needed)), self._read_parts()  # which keeps them alive
        if list(map(id, parts)) != self._part_identities:
            return None
        if (count := self.words.unchanged()) < len(self.words.values):
            changed = self.steady[count : count + 1]  # a class's table counts as a whole, and a module's does not
            watch.restless.update(id(table) for table in changed if "__builtins__" in table or table is sys.modules)
            return None
        for function, holders, expected in self._facts:
            if list(map(function, map(operator.call, holders))) != expected:
                return None
        arguments += watch.blanks
        collections.deque(map(arguments.__setitem__, watch.needed_places, needed), 0)
        return arguments


class Watch:
    """Stands before a guard. `needed` are the places of the values that the caller uses."""

    def __init__(self, guard: Guard, needed: Sequence[int]) -> None:
        self.guard, self.restless = guard, set[int]()  # tables of globals that keep changing, by identity
        self.needed_places = [place for place in dict.fromkeys(needed) if place >= guard.arguments]
        self._snapshot: _Snapshot | None = None
        self._pause, self._failures = 1, 0  # a recording that is replayed once is not worth a snapshot
        self._is_prepared = False

    def values(self, roots: Sequence[Any]) -> Values | None:
        guard, snapshot = self.guard, self._snapshot
        if (arguments := guard.argument_values(roots)) is None:
            return None
        if snapshot is not None and snapshot.is_confirmed:
            try:
                if (values := snapshot.values(self, arguments)) is not None:
                    self._failures = 0
                    return values
            except (AttributeError, TypeError, RuntimeError):  # a holder is gone, or another thread is changing it
                pass
        if (values := guard.other_values(arguments)) is not None:
            self._renew(values)
        return values

    def _renew(self, values: Values) -> None:
        """Another thread may change an object between the guard and the snapshot, so the next call confirms it."""
        if self._pause:
            self._pause -= 1
            return
        if not self._is_prepared and not self._prepare(values):
            self._pause = sys.maxsize
            return
        identities, earlier = np.fromiter(map(id, values), np.int64, len(values)), self._snapshot
        if earlier is not None and not earlier.is_confirmed and (earlier.identities == identities)[self.inside].all():
            earlier.is_confirmed = earlier.values(self, values[: self.guard.arguments]) is not None
            if earlier.is_confirmed:
                return
        self._failures += 1
        if self._failures % 4:
            self._snapshot = _Snapshot(self, values, identities)
        else:
            self._snapshot, self._pause = None, min(self._failures, _LONGEST_PAUSE)

    def _prepare(self, values: Values) -> bool:
        guard = self.guard
        if not is_available() or not all(type(values[place]).__weakrefoffset__ for place in self.needed_places):
            return False
        self.plan, self.inside = _plan(values, guard.objects), np.array(guard.objects, np.int64)
        self.entrances, self.outside = picker(guard.entrances), picker(guard.argument_objects)
        self.needed, self.constants = picker(self.needed_places), picker(guard.constants)
        self.tensors = picker([place for place in guard.objects if isinstance(values[place], Tensor)])
        self.blanks = [None] * (len(values) - guard.arguments)
        self._is_prepared = True
        return True
