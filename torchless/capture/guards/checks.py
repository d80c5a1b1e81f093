"""A guard: steps that read objects' parts into one list of values, and steps that compare those with what they were.

Each step handles many objects in a loop that runs no bytecode. Objects are matched by structure and not by identity,
so a guard keeps no model, cache or tensor alive.
"""

import bisect
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torchless.capture.guards.object_kinds import same_value

Values = list[Any]
Pick = Callable[[Values], Sequence[Any]]
RACES = (LookupError, RuntimeError, AttributeError, TypeError)
"""What reading an object may raise while another thread changes it."""
_flattened = itertools.chain.from_iterable


def picker(places: Sequence[int]) -> Pick:
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class Step(NamedTuple):
    """`run` returns a true value on a mismatch. `culprit` then says at which place among the values."""

    run: Callable[[Values], Any]
    culprit: Callable[[Values], int]


def _first(places: Sequence[int], differs: Iterable[Any]) -> int:
    return next(itertools.compress(places, differs), places[0])


def read(function: Callable[[Any], Any], places: Sequence[int]) -> Step:
    pick = picker(places)
    return Step(lambda values: values.extend(map(function, pick(values))), lambda values: places[0])


def read_many(function: Callable[[Any], Iterable[Any]], places: Sequence[int], total: int) -> Step:
    """`total` is how many values there must then be."""
    pick = picker(places)

    def differs(values: Values) -> bool:
        values += _flattened(map(function, pick(values)))
        return len(values) != total

    return Step(differs, lambda values: places[0])


def look_up(tables: Sequence[dict[str, Any]], names: Sequence[str], missing: object) -> Step:
    absent = itertools.repeat(missing)
    return Step(lambda values: values.extend(map(dict.get, tables, names, absent)), lambda values: 0)


def facts(function: Callable[[Any], Any], places: Sequence[int], present: Values) -> Step:
    """That `function`, whose results `==` compares faithfully, gives what it does for the `present` values."""
    pick = picker(places)
    expected = list(map(function, pick(present)))
    return Step(
        lambda values: list(map(function, pick(values))) != expected,
        lambda values: _first(places, map(operator.ne, map(function, pick(values)), expected)),
    )


def differences(found: Sequence[Any], expected: Sequence[Any]) -> Iterable[int]:
    others = itertools.compress(itertools.count(), map(operator.is_not, found, expected))
    return (at for at in others if not same_value(found[at], expected[at]))


def constants(places: Sequence[int], present: Values) -> Step:
    pick = picker(places)
    expected = pick(present)

    def differs(values: Values) -> bool:
        found = pick(values)
        return any(map(operator.is_not, found, expected)) and any(True for _ in differences(found, expected))

    return Step(differs, lambda values: places[next(iter(differences(pick(values), expected)))])


def aliases(places: Sequence[int], earlier: Sequence[int]) -> Step:
    pick, pick_earlier = picker(places), picker(earlier)
    return Step(
        lambda values: any(map(operator.is_not, pick(values), pick_earlier(values))),
        lambda values: _first(places, map(operator.is_not, pick(values), pick_earlier(values))),
    )


def distinct(places: Sequence[int]) -> Step:
    pick = picker(places)

    def culprit(values: Values) -> int:
        first: dict[int, int] = {}
        return _first(places, (first.setdefault(id(values[place]), place) != place for place in places))

    return Step(lambda values: len(set(map(id, pick(values)))) != len(places), culprit)


class Origin(NamedTuple):
    """Where a run of values came from: for each, the place of the object that held it, and how it is spelled."""

    start: int
    describe: Callable[[int], tuple[int | None, str]]


def _passed(runs: Sequence[Callable[[Values], Any]], values: Values) -> Values | None:
    try:
        return None if any(map(operator.call, runs, itertools.repeat(values))) else values
    except RACES:
        return None


class Guard:
    """The arguments come first, with the tensors and plain containers in them. They are new objects in most calls."""

    def __init__(self) -> None:
        self.origins: list[Origin] = []
        self.arguments = 0  # how many values their part has
        self._steps: list[Step] = []
        self._argument_runs: list[Callable[[Values], Any]] = []
        self._runs = self._argument_runs
        # For a `Watch`, by place:
        self.argument_objects: list[int] = []
        self.entrances: list[int] = []  # among the arguments, the objects that belong to the second part
        self.objects: list[int] = []  # of the second part, as are the following
        self.constants: list[int] = []
        self.unstored_facts: list[
            tuple[Callable[[Any], Any], Sequence[int]]
        ] = []  # which an object's words do not decide
        self.unstored_parts: list[tuple[Callable[[Any], Iterable[Any]], Sequence[int]]] = []
        self.lookups: list[tuple[dict[str, Any], str]] = []
        self.tables: dict[int, dict[str, Any]] = {}

    def add(self, step: Step) -> None:
        self._steps.append(step)
        self._runs.append(step.run)

    def end_arguments(self, count: int) -> None:
        self.arguments, self._runs = count, []

    def add_stored_facts(self, function: Callable[[Any], Any], places: Sequence[int], present: Values) -> None:
        """About a tensor's or a storage's own fields."""
        if early := [place for place in places if place < self.arguments]:
            self._steps.append(step := facts(function, early, present))
            self._argument_runs.append(step.run)
        if late := [place for place in places if place >= self.arguments]:
            self.add(facts(function, late, present))

    def argument_values(self, roots: Sequence[Any]) -> Values | None:
        return _passed(self._argument_runs, list(roots))

    def other_values(self, arguments: Values) -> Values | None:
        return _passed(self._runs, arguments)

    def values(self, roots: Sequence[Any]) -> Values | None:
        """All that is guarded, if it is as it was."""
        arguments = self.argument_values(roots)
        return arguments and self.other_values(arguments)

    def mismatch(self, roots: Sequence[Any]) -> int | None:
        """The place of the first value that is not as it was."""
        values = list(roots)
        try:
            return next((step.culprit(values) for step in self._steps if step.run(values)), None)
        except RACES:
            return 0

    def path(self, place: int) -> list[str]:
        """The steps from a root, such as an argument or a global, to a value."""
        origin = self.origins[bisect.bisect_right(self.origins, place, key=operator.itemgetter(0)) - 1]
        holder, label = origin.describe(place - origin.start)
        return [label] if holder is None else [*self.path(holder), label]
