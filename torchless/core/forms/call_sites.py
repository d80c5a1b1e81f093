"""Inline caches for ops. A call that keeps coming gets a *variant*: a function that checks its arguments, and then does
only what the op did for such arguments. `capture.eager` writes the variants.
"""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from torchless.core.lazy import observing
from torchless.core.primitives import settings
from torchless.core.tensor import Tensor, devices
from torchless.core.tensor.layout import SEQUENCES
from torchless.core.tensor.shape_caches import charge
from torchless.core.tensor.thread_state import mode
from torchless.engine import compiled

Variant = Callable[[tuple[Any, ...], Any], Any]
"""Takes a call's arguments and keywords, and returns its result. Or it returns `MISSED`, and has done nothing."""
Link = Callable[[Variant], Variant]
"""Makes a variant, given where that passes on the calls that it does not fit."""
Table = dict[Any, Variant | None]

MISSED: Any = object()
SIGHTINGS, _SURELY_PAYS = 3, 128  # misses before a trace, at least and at most
_NEWEST = 4  # of a site's keys. Those of a growing shape are gone for good before they are older
MOST_TRACES, _MOST_REFUSALS, _LONGEST_UNSPLIT = 8, 2, 3  # in one chain
_SHARE, _MOST_CREDIT = 0.06, 0.1  # of a thread's time, and seconds, that traces may take before they surely pay

trace: Callable[[Site, tuple[Any, ...], Any], tuple[Link, bool] | None] = lambda site, args, kwargs: None  # noqa: E731
"""The facade sets it. It also says whether the variant is for certain numbers only."""


def key_of(first: Any) -> Any:
    """Of a call's first argument. Integers share a few keys, since there is no end to them."""
    if isinstance(first, Tensor):
        return first._layout
    if type(first) is int:
        return first & 255
    if isinstance(first, SEQUENCES) and first:
        return item._layout if isinstance(item := first[0], Tensor) else item & 15 if type(item) is int else list
    return type(first)


def _second_key(args: tuple[Any, ...]) -> Any:
    second = args[1] if len(args) > 1 else None
    if type(second) is not tuple:
        return type(second) if type(second) is int else key_of(second)
    key: tuple[Any, ...] = ()
    for item in second:
        key += (item._layout if type(item) is Tensor else type(item),)
    return key


class Site:
    """One op under one name. `variants` has the first of a chain for each key, or None if the op is simply called."""

    __slots__ = ("chains", "first_miss", "function", "variants")

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.chains, self.first_miss = function, 0, self._start_chain
        self.variants: Table = {}

    def _start_chain(self, args: tuple[Any, ...], kwargs: Any) -> Any:
        _in_use.add(self)
        return _Chain(self, self.variants, key_of(args[0])).miss(args, kwargs)

    def attempt(self, args: tuple[Any, ...], kwargs: Any) -> Any:
        """A variant that stands for them all."""
        variant = self.variants.get(key_of(args[0]), self.first_miss)
        return MISSED if variant is None else variant(args, kwargs)


_in_use: set[Site] = set()


@settings.with_routes
def forget() -> None:
    for site in list(_in_use):
        site.variants.clear()


class _Budget(threading.local):
    overdrawn_until = 0.0  # in the thread's time


_budget = _Budget()


def _may_trace() -> bool:
    if observing.waiting or mode.saved_hooks or compiled.thread.mode is not compiled.EAGER or sys.is_finalizing():
        return False
    return not devices.selection.entered and devices.default_device() is devices.CPU


def _timed_trace(site: Site, args: tuple[Any, ...], kwargs: Any) -> tuple[Link, bool] | None:
    began, found = time.perf_counter(), trace(site, args, kwargs)
    paid_until = max(_budget.overdrawn_until, time.thread_time() - _MOST_CREDIT / _SHARE)
    _budget.overdrawn_until = paid_until + (time.perf_counter() - began) / _SHARE
    return found


class _Traced(NamedTuple):
    link: Link
    has_numbers: bool
    second_key: Any


class _Chain:
    """The variants for one key, oldest first. It ends in `miss`."""

    __slots__ = ("_due", "_key", "_misses", "_number", "_site", "_table", "_traced", "_traces")

    def __init__(self, site: Site, table: Table, key: Any) -> None:
        self._site, self._table, self._key, self._traces = site, table, key, 0
        self._traced: list[_Traced] = []
        self._misses, self._due = 0, SIGHTINGS
        self._number = site.chains = site.chains + 1
        table[key] = self.miss
        charge()

    def miss(self, args: tuple[Any, ...], kwargs: Any) -> Any:
        self._misses += 1
        if self._misses < self._due:
            return MISSED
        if self._is_early() or not _may_trace():
            self._due += 1 + self._misses // 2
            return MISSED
        self._traces += 1
        self._misses, self._due = 0, SIGHTINGS * self._traces
        traced, second_key = self._traced, _second_key(args)
        may_split = self._table is self._site.variants and len(args) > 1
        if may_split and len(traced) >= _LONGEST_UNSPLIT and any(each.second_key != second_key for each in traced):
            self._table[self._key] = _split(self._site, traced)
        elif self._traces > MOST_TRACES:
            # So many variants for certain numbers mean that some number keeps changing. They would only cost time.
            lasting = [each for each in traced if not each.has_numbers]
            self._install(lasting if len(traced) - len(lasting) > MOST_TRACES // 2 else traced, _missed)
        elif (found := _timed_trace(self._site, args, kwargs)) is None and may_split:
            self._table[self._key] = _split(self._site, traced)
        elif found and (result := found[0](_missed)(args, kwargs)) is not MISSED:
            self.add(_Traced(*found, second_key))
            return result
        elif not traced and self._traces >= _MOST_REFUSALS:
            self._install([], _missed)
        return MISSED

    def _is_early(self) -> bool:
        chains, misses = self._site.chains, self._misses
        may_be_passing = chains - self._number < _NEWEST and misses < 2 * chains - _NEWEST
        return misses < _SURELY_PAYS and (may_be_passing or time.thread_time() < _budget.overdrawn_until)

    def add(self, traced: _Traced) -> None:
        self._traced.append(traced)
        self._install(self._traced, self.miss)

    def _install(self, traced: list[_Traced], last: Variant) -> None:
        for each in reversed(traced):
            last = each.link(last)
        self._table[self._key] = None if last is _missed else last


def _split(site: Site, traced: list[_Traced]) -> Variant:
    """A chain for each kind of second argument, as an index or the other operand, in the place of one long one."""
    table: Table = {}
    chains = {each.second_key: _Chain(site, table, each.second_key) for each in traced}
    for each in traced:
        chains[each.second_key].add(each)

    def choose(args: tuple[Any, ...], kwargs: Any) -> Any:
        if (variant := table.get(key := _second_key(args), MISSED)) is MISSED:
            variant = _Chain(site, table, key).miss
        return MISSED if variant is None else variant(args, kwargs)

    return choose


def _missed(args: tuple[Any, ...], kwargs: Any) -> Any:
    return MISSED
