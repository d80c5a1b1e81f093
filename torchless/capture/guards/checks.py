"""A guard: a tree of values, each read from the one that holds it and compared with what it was.

Objects are matched by structure and not by identity, so a guard keeps no model, cache or tensor alive.
"""

import array
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torchless.capture.guards import interpreter
from torchless.capture.guards.interpreter import CHECK_SHIFT, SOURCE_SHIFT, STORES, TARGET_SHIFT, WORDS, Check, Fetch

Values = list[Any]
Pick = Callable[[Values], Sequence[Any]]

_BY_NUMBER = (Fetch.ENTRY, Fetch.SLOT, Fetch.ITEM)  # the operand of any other is an object
_FEW = 40  # values, whose identities Python takes as quickly as numpy starts


def picker(places: Sequence[int]) -> Pick:
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class Guard:
    """Values are numbered by their place, starting with the roots. Each has the instruction that fetches it."""

    def __init__(self, roots: Sequence[str]) -> None:
        self.arguments = 0  # how many values are arguments, or tensors and plain containers in those
        self._holders: list[int | None] = []
        self._labels: list[Any] = []
        self._fetched_by: list[int] = []  # by place, the first word of its instruction
        self._subjects: list[int] = []  # by instruction, the place that it is about
        self._words = array.array("Q")
        self._held: list[Any] = []  # the objects whose addresses are in the instructions
        self._last: list[Callable[[Values], int | None]] = []
        for place, label in enumerate(roots):
            self._add(None, label, Fetch.SOURCE, None, place)

    def _emit(self, subject: int, fetch: Fetch, operand: Any, source: int = 0) -> int:
        if fetch not in _BY_NUMBER:
            self._held.append(operand)
            operand = id(operand)
        self._subjects.append(subject)
        self._words.extend((fetch | source << SOURCE_SHIFT | subject << TARGET_SHIFT, operand, 0))
        return len(self._words) - WORDS

    def _add(self, holder: int | None, label: Any, fetch: Fetch, operand: Any, source: int = 0) -> int:
        place = len(self._holders)
        self._holders.append(holder)
        self._labels.append(label)
        self._fetched_by.append(self._emit(place, fetch, operand, source))
        return place

    def _expect(self, instruction: int, check: Check, expected: Any) -> None:
        if check is not Check.ITEMS and check is not Check.LENGTH:
            self._held.append(expected)
            expected = id(expected)
        self._words[instruction] |= check << CHECK_SHIFT
        self._words[instruction + 2] = expected

    def keep(self, place: int) -> None:
        """Have the guard return the value at this place. Other values may only be checked."""
        self._words[self._fetched_by[place]] |= STORES

    def require(self, place: int, check: Check, expected: Any) -> None:
        """A value's first check is made as it is fetched, and so before any of its parts is read."""
        if self._words[instruction := self._fetched_by[place]] >> CHECK_SHIFT & 7:
            return self.require_of(place, Fetch.SOURCE, None, check, expected)
        self._expect(instruction, check, expected)

    def require_of(self, place: int, fetch: Fetch, operand: Any, check: Check, expected: Any) -> None:
        """Check something that is fetched from a value, and needs no place of its own."""
        self.keep(place)
        self._expect(self._emit(place, fetch, operand, place), check, expected)

    def read(self, place: int, fetch: Fetch, operand: Any, label: str) -> int:
        self.keep(place)
        return self._add(place, label, fetch, operand, place)

    def read_items(self, place: int, listing: Callable[[Any], Any] | None, labels: Sequence[Any]) -> list[int]:
        """Unpack a collection, or what `listing` gives for it. There must be an item for each label."""
        self.require_of(place, Fetch.CALL if listing else Fetch.SOURCE, listing, Check.ITEMS, len(labels))
        return [self._add(place, label, Fetch.ITEM, at) for at, label in enumerate(labels)]

    def read_entries(
        self, place: int, keys: tuple[Any, ...], labels: dict[int, Any], table: dict[Any, Any] | None = None
    ) -> list[int]:
        """Require a dictionary's keys, and read the values at some positions. A label inside a tuple is a key.

        The dictionary is the value at `place`, unless it is given as `table`.
        """
        self.require_of(place, Fetch.SOURCE if table is None else Fetch.OPERAND, table, Check.KEYS, keys)
        parts = [self._add(place, label, Fetch.ENTRY, at) for at, label in labels.items()]
        if keys and len(keys) - 1 not in labels:
            self._emit(place, Fetch.ENTRY, len(keys) - 1)
        return parts

    def look_up(self, table: dict[str, Any], name: str, label: str) -> int:
        return self._add(None, label, Fetch.GLOBAL, (table, name))

    def add(self, check: Callable[[Values], int | None]) -> None:
        """Add a last check, which takes the kept values and returns the place of one that has changed, or None."""
        self._last.append(check)

    def _run(self, roots: Sequence[Any]) -> tuple[Values, int | None]:
        values: Values = [None] * len(self._holders)
        values[: len(roots)] = roots
        if (passed := interpreter.run(self._words, values)) < len(self._subjects):
            return values, self._subjects[passed]
        for check in self._last:
            if (place := check(values)) is not None:
                return values, place
        return values, None

    def values(self, roots: Sequence[Any]) -> Values | None:
        """The kept values by place, or None if anything has changed."""
        values, changed = self._run(roots)
        return values if changed is None else None

    def mismatch(self, roots: Sequence[Any]) -> int | None:
        """The place of the first value that is not as it was."""
        return self._run(roots)[1]

    def path(self, place: int) -> list[str]:
        """The steps from a root, such as an argument or a global, to a value."""
        holder, label = self._holders[place], self._labels[place]
        label = f"[{label[0]!r}]" if type(label) is tuple else label
        return [label] if holder is None else [*self.path(holder), label]


def aliases(places: Sequence[int], earlier: Sequence[int]) -> Callable[[Values], int | None]:
    pick, pick_earlier = picker(places), picker(earlier)
    return lambda values: next(
        itertools.compress(places, map(operator.is_not, pick(values), pick_earlier(values))), None
    )


def distinct(places: Sequence[int], arguments: Sequence[int] = ()) -> Callable[[Values], int | None]:
    """A check that the objects at `places` differ from each other and from the call's `arguments`."""
    pick, pick_arguments, indices = picker(places), picker(arguments), np.array(places, np.intp)
    latest: tuple[bytes, set[int]] = b"", set()  # the identities of the last call, in order and as a set

    def check(values: Values) -> int | None:
        nonlocal latest
        ordered, identities = latest
        if len(places) <= _FEW:
            identities = set(map(id, pick(values)))
        elif (now := interpreter.addresses(values, indices)) != ordered:
            latest = now, (identities := set(map(id, pick(values))))
        if len(identities) == len(places) and identities.isdisjoint(map(id, pick_arguments(values))):
            return None
        first = {id(values[place]): place for place in arguments}
        return next(place for place in places if first.setdefault(id(values[place]), place) != place)

    return check
