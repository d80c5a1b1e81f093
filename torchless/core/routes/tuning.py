"""Autotuning: tuned candidates are checked on first use, and timed on the shapes where a program does its work."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torchless.core.lazy import fusion, observing
from torchless.core.primitives import settings, transfer
from torchless.core.routes.candidate import Candidate
from torchless.core.routes.problems import Route
from torchless.core.tensor import Tensor
from torchless.core.tensor.layout import Layout
from torchless.engine import compiled, signals
from torchless.engine.runtime import cache, progress
from torchless.engine.runtime.device import Device, OutOfResources
from torchless.engine.runtime.precompiling import precompile
from torchless.engine.runtime.totals import totals
from torchless.errors import OutOfMemoryError

BUDGET_SECONDS = 3.0  # of timing in a process, outside max-autotune. A later process goes on from there
LARGE = 1 << 22  # multiplications, from which tiles beat a thread for each result, and max-autotune times them
# A class of shapes is timed once it has done this many multiplications, and this share of all.
WORTH_TUNING, _LEAST_SHARE = 1 << 35, 1 / 512
_MARGIN = 0.9  # of the best time so far, which a rival must beat. A smaller gain may be noise
_SHORTEST_TIMING, _MOST_CALLS = 1e-3, 32

dropped: set[tuple[Device, str]] = set()
"""The names of the candidates that failed."""


class _Ranking:
    """What is known of the candidates for one class of shapes. It is kept on disk, for this card and driver."""

    def __init__(self, key: str, preferred: str, *names: str) -> None:
        self._key, self.work = f"ranking {cache.code_version()} {key} {preferred} {names}", 0
        self.winner, self.untimed = preferred, [name for name in names if name != preferred]
        if stored := cache.read(self._key):
            self.winner, self.untimed = json.loads(stored)

    def is_due(self, more_work: int) -> bool:
        self.work += more_work
        is_worth_it = self.work >= max(WORTH_TUNING, _LEAST_SHARE * totals.tunable_work)
        return is_worth_it and totals.tuning_seconds < BUDGET_SECONDS

    def save(self) -> None:
        cache.store(self._key, json.dumps([self.winner, self.untimed]).encode())


_ranking = functools.cache(_Ranking)


def log2_buckets(*sizes: int) -> tuple[int, ...]:
    return tuple((size - 1).bit_length() for size in sizes)


def _shape_class(field: Any) -> Any:
    """What a kernel's speed depends on. Problems whose fields agree in this share a winner."""
    if not isinstance(field, Layout):
        return field
    are_aligned = [not size % 8 for size in field.shape[-2:]]
    return field.dtype, log2_buckets(*field.shape), [min(step, 2) for step in field.strides], are_aligned


def chosen(problem: Any, candidates: Sequence[Candidate[Any]]) -> Route | None:
    """None if no candidate is sound. A small problem takes the first that is, and so do deterministic algorithms."""
    exact = [candidate for candidate in candidates if not candidate.uses_tf32]
    route = _chosen(problem, exact)
    if route is None or len(exact) == len(candidates):
        return route
    coarse = functools.cache(lambda: _chosen(problem, candidates) or route)
    return lambda *operands: (coarse() if settings.allows_tf32() else route)(*operands)


def _chosen(problem: Any, candidates: Sequence[Candidate[Any]]) -> Route | None:
    preferred = next((candidate for candidate in candidates if _is_sound(problem, candidate)), None)
    if preferred is None:
        return None
    fixed, work = preferred.build(problem), problem.work
    if work < LARGE or len(candidates) == 1:
        return fixed
    by_name = {candidate.name: candidate for candidate in candidates}

    @functools.cache
    def ranking_for(searches: bool) -> _Ranking:
        names = [name for name, candidate in by_name.items() if searches or not candidate.is_costly]
        key = f"{problem.out.backend.identity} {[*map(_shape_class, problem)]} {searches}"
        return _ranking(key, preferred.name, *names)

    @functools.cache
    def route_by(name: str) -> Route:
        return by_name[name].build(problem) if name != preferred.name and _is_sound(problem, by_name[name]) else fixed

    def run(*operands: Any) -> Tensor:
        observing.refuse_variant()
        if settings.is_choice_fixed():
            return fixed(*operands)
        ranking = ranking_for(searches := compiled.thread.mode.searches)
        totals.tunable_work += work
        if ranking.untimed and (searches or ranking.is_due(work)):
            with observing.paused():
                mode = compiled.EAGER._replace(searches=searches)
                compiled.call(mode, _tune, (ranking, problem, by_name, operands, searches), {})
        totals.tuned_work += 0 if ranking.untimed else work
        return route_by(ranking.winner)(*operands)

    return run


def _succeeds(backend: Device, candidate: Candidate[Any], attempt: Callable[[], bool]) -> bool:
    if (backend, candidate.name) in dropped:
        return False
    try:
        return attempt()
    except (MemoryError, OutOfMemoryError):
        raise
    except OutOfResources:
        return False
    except Exception as error:  # compilers and drivers fail in their own ways
        dropped.add((backend, candidate.name))
        failure = f"torchless's {candidate.name} failed its trial on {backend.name}"
        warnings.warn(f"{failure}, and is not used: {error}", stacklevel=1)
        return False


@observing.paused()
def _is_sound(problem: Any, candidate: Candidate[Any]) -> bool:
    trial = signals.import_whole("torchless.core.routes.trials").passes
    attempt = functools.partial(compiled.call, compiled.EAGER, trial, (candidate, problem), {})
    return _succeeds(problem.out.backend, candidate, attempt)


def _tune(
    ranking: _Ranking, problem: Any, by_name: dict[str, Candidate[Any]], operands: Sequence[Any], searches: bool
) -> None:
    """Times rivals against the winner so far, while the budget lasts. One that has no room now is left for later."""
    backend, best, free = problem.out.backend, by_name[ranking.winner], problem.out.backend.report().free_memory
    rivals = [by_name[name] for name in ranking.untimed if by_name[name].workspace(problem) <= free]
    ranking.work = 0
    if not rivals or not _is_sound(problem, best):
        return
    precompile(functools.partial(_is_sound, problem, rival) for rival in rivals)

    def call(candidate: Candidate[Any]) -> Callable[[], Tensor]:
        return functools.partial(candidate.build(problem), *operands)

    to_beat = math.inf

    def challenge(rival: Candidate[Any]) -> bool:
        nonlocal best, to_beat
        if (seconds := _seconds(backend, call(rival), to_beat)) < to_beat:
            if rival.is_costly:  # its kernel was made for these operands, so no trial has run it
                _require_agreement(call(rival)(), call(best)())
            best, to_beat = rival, seconds * _MARGIN
        return True

    with contextlib.suppress(OutOfMemoryError):
        to_beat = _seconds(backend, call(best), to_beat) * _MARGIN
        for rival in rivals:
            if not searches and totals.tuning_seconds >= BUDGET_SECONDS:
                break
            if _is_sound(problem, rival):
                _succeeds(backend, rival, functools.partial(challenge, rival))
            ranking.winner, ranking.untimed = best.name, [name for name in ranking.untimed if name != rival.name]
    totals.tunings += 1
    ranking.save()


def _seconds(backend: Device, call: Callable[[], Tensor], to_beat: float) -> float:
    """The shortest time of a call. Short ones are timed in a row, so that waiting for the device counts for little."""

    def timed(count: int) -> float:
        began = time.perf_counter()
        for _ in range(count):
            for result in found if isinstance(found := call(), list) else [found]:
                fusion.materialise(result._storage)
        backend.synchronize()
        return (time.perf_counter() - began) / count

    backend.synchronize()  # earlier work must not count
    with progress.tuning():
        timed(1)  # which may compile
        if (first := timed(1)) > 2 * to_beat + _SHORTEST_TIMING:
            return first
        count = min(math.ceil(_SHORTEST_TIMING / first), _MOST_CALLS)
        return min(first, timed(count), timed(count))


def _require_agreement(got: Tensor, wanted: Tensor) -> None:
    arrays = (transfer.to_array(each).astype(np.float64) for each in (got, wanted))
    first, second = (np.nan_to_num(array, posinf=0, neginf=0) for array in arrays)
    if np.abs(first - second).max() > 0.02 * np.abs(second).max():
        raise ArithmeticError("it gave wrong values")
