"""Connectionist temporal classification (Graves et al., 2006), in logarithms.

`scores` is (step, sequence, class). `table` has three rows: each sequence's first target, its count of labels and its
count of steps. The states are a sequence's labels with blanks around each, and `BORDER` more blanks at both ends.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence

from tinygrad import UOp, dtypes

from torchless.mappings.elementwise.elementary import exp, log
from torchless.mappings.language.kernel import Array, Index, Kernel

BORDER = 2  # impossible states, so that each state has two neighbours on either side
_RUN = 256  # states that the CPU takes together


def with_blanks(k: Kernel, out: Array, fault: Array, targets: Array, table: Array, blank: Index, limit: Index) -> None:
    """A label that is not below `limit` goes into `fault`, as in `gather_scatter`, and leaves a blank."""
    with k.elements(out.shape) as (sequence, place):
        number = k.settle((place - BORDER) >> 1)
        out[sequence, place] = k.settle(blank, dtypes.int32)
        with k.when((place & 1).ne(0) & (number > -1) & (number < k.settle(table[1, sequence], k.index_dtype))):
            label = k.settle(targets[k.settle(table[0, sequence], k.index_dtype) + number], dtypes.int64)
            is_valid = k.settle((label > -1) & (label < k.settle(limit, dtypes.int64)))
            with k.when(is_valid):
                out[sequence, place] = label.cast(dtypes.int32)
            with k.when(is_valid.logical_not()):
                fault.memory[0], fault.memory[1], fault.memory[2] = 1, label, k.settle(limit, dtypes.int64)


def _log_sum(k: Kernel, terms: Sequence[UOp]) -> UOp:
    top = terms[0]
    for term in terms[1:]:
        top = top.maximum(term)
    top = k.settle(top.eq(-math.inf).where(0, top))
    return k.settle(log(sum((exp(term - top) for term in terms[1:]), exp(terms[0] - top))) + top)


def _joined(k: Kernel, states: Array, sequence: UOp, place: UOp, way: int, paths: Sequence[UOp]) -> UOp:
    """Of the paths that stay, move on, or skip a blank. Their states lie 0, 1 and 2 times `way` from `place`."""
    may_skip = states[sequence, place].ne(states[sequence, place + 2 * way])
    return _log_sum(k, [*paths[:2], k.settle(may_skip.where(paths[2], -math.inf))])


def _counts(k: Kernel, table: Array, sequence: UOp) -> tuple[UOp, UOp]:
    """Of states and of steps."""
    return k.settle(table[1, sequence] * 2 + 1, k.index_dtype), k.settle(table[2, sequence], k.index_dtype)


def _loss(k: Kernel, paths: Array, table: Array, sequence: UOp) -> UOp:
    """A path ends on the last blank or on the last label."""
    count, steps = _counts(k, table, sequence)
    return k.settle(-_log_sum(k, [paths[sequence, steps, count + BORDER - back] for back in (1, 2)]))


def _room(k: Kernel) -> int:
    return 1 if k.on_gpu else _RUN


@contextlib.contextmanager
def _runs(k: Kernel, count: UOp) -> Iterator[tuple[UOp, UOp]]:
    """The first place and the length of each. A loop vectorises only if it neither gathers nor writes what it reads."""
    with k.loop((count + _room(k) - 1) // _room(k)) as number:
        yield k.settle(number * _room(k) + BORDER), k.settle((count - number * _room(k)).minimum(_room(k)))


def _only_at(place: UOp, wanted: Index, like: Array) -> UOp:
    return place.eq(wanted).where(0, UOp.const(-math.inf, like.format.opmath))


def forward_variables(k: Kernel, out: Array, scores: Array, states: Array, table: Array) -> None:
    """For each sequence, count of steps and state, the paths that end there. A short sequence leaves the rest unset."""
    with k.parallel(out.shape[:1]) as (sequence,):
        (count, steps), totals = _counts(k, table, sequence), k.scratch(out.format.opmath, _room(k))
        with k.plain_loop(count + BORDER) as place:
            out[sequence, 0, place] = _only_at(place, BORDER, out)
        with k.loop(steps) as step:
            for edge in range(BORDER):
                out[sequence, step + 1, edge] = UOp.const(-math.inf, out.format.opmath)
            with _runs(k, count) as (first, length):
                with k.short_loop(length) as at:
                    earlier = [out[sequence, step, first + at - back] for back in range(3)]
                    totals[at] = _joined(k, states, sequence, first + at, -1, earlier)
                with k.plain_loop(length) as at:
                    label = k.settle(states[sequence, first + at], k.index_dtype)
                    out[sequence, step + 1, first + at] = totals[at] + scores[step, sequence, label]


def losses(k: Kernel, out: Array, paths: Array, table: Array, *, zero_infinity: bool) -> None:
    with k.parallel(out.shape) as (sequence,):
        loss = _loss(k, paths, table, sequence)
        out[sequence] = loss.eq(math.inf).where(0, loss) if zero_infinity else loss


def gradient(
    k: Kernel,
    out: Array,
    later: Array,
    scores: Array,
    paths: Array,
    states: Array,
    table: Array,
    *,
    zero_infinity: bool,
) -> None:
    """Each class's probability less its share of the paths, which is right for normalised scores, as in PyTorch.

    `later` is room for each sequence's backward variables at two steps.
    """
    with k.parallel(out.shape[1:2]) as (sequence,):
        (count, steps), loss = _counts(k, table, sequence), _loss(k, paths, table, sequence)
        steps = k.settle(loss.eq(math.inf).where(0, steps)) if zero_infinity else steps
        totals, shares = (k.scratch(out.format.opmath, _room(k)) for _ in range(2))
        with k.loops([-steps + out.shape[0], out.shape[2]]) as (step, label):
            out[steps + step, sequence, label] = loss.const_like(0)
        with k.plain_loop(count + 2 * BORDER) as place:
            later[sequence, 0, place] = later[sequence, 1, place] = _only_at(place, count + BORDER - 1, out)
        with k.loop(steps) as done:
            step, turn = k.settle(steps - 1 - done), k.settle(done & 1)
            with k.short_loop(out.shape[2]) as label:
                score = scores[step, sequence, label]
                is_undefined = score.eq(-math.inf) | (loss < math.inf).logical_not()
                out[step, sequence, label] = is_undefined.where(math.nan, exp(score))
            with _runs(k, count) as (first, length):
                with k.short_loop(length) as at:
                    following = [later[sequence, turn, first + at + ahead] for ahead in range(3)]
                    totals[at] = total = _joined(k, states, sequence, first + at, 1, following)
                    shares[at] = exp(paths[sequence, step + 1, first + at] + total + loss)
                with k.plain_loop(length) as at:
                    label = k.settle(states[sequence, first + at], k.index_dtype)
                    later[sequence, turn ^ 1, first + at] = totals[at] + scores[step, sequence, label]
                    out[step, sequence, label] = out[step, sequence, label] - shares[at]
