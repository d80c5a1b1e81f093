"""A step length that meets the strong Wolfe conditions (Nocedal and Wright, Numerical Optimization, 3.5)."""

from collections.abc import Callable
from typing import NamedTuple

import torch

_DECREASE, _CURVATURE = 1e-4, 0.9
_NARROWEST = 1e-9


class Trial(NamedTuple):
    """The objective at one distance along the search direction."""

    length: float
    loss: float
    slope: float
    grad: torch.Tensor


def _cubic_minimum(one: Trial, other: Trial, low: float, high: float) -> float:
    """Where, from `low` to `high`, the cubic through two trials is least. The middle if it has no minimum."""
    left, right = sorted((one, other), key=lambda trial: trial.length)
    width = right.length - left.length
    bend = left.slope + right.slope - 3 * (right.loss - left.loss) / width if width else float("nan")
    square = bend * bend - left.slope * right.slope
    if not square >= 0 or not (divisor := right.slope - left.slope + 2 * square**0.5):
        return (low + high) / 2
    return min(max(right.length - width * (right.slope + square**0.5 - bend) / divisor, low), high)


def strong_wolfe(attempt: Callable[[float], Trial], start: Trial, length: float, reach: float, budget: int) -> Trial:
    """Tries `length`, and at most `budget` more. `reach` is the largest element of the direction."""

    def is_too_high(trial: Trial) -> bool:
        """In the parameters' precision, as in PyTorch. Near a minimum, no loss could show a finer decrease."""
        limit = torch.tensor(start.loss + _DECREASE * trial.length * start.slope, dtype=start.grad.dtype, device="cpu")
        return bool(limit < trial.loss)

    def is_flat(trial: Trial) -> bool:
        return abs(trial.slope) <= -_CURVATURE * start.slope

    # Go further until two trials enclose a minimum.
    before, trial = start, attempt(length)
    for spent in range(budget):
        if is_too_high(trial) or (spent > 1 and trial.loss >= before.loss):
            break
        if is_flat(trial):
            return trial
        if trial.slope >= 0:
            break
        nearest = trial.length + 0.01 * (trial.length - before.length)
        before, trial = trial, attempt(_cubic_minimum(before, trial, nearest, 10 * trial.length))
    else:
        before, spent = start, budget

    # Narrow the interval, from the end with the lower loss.
    best, other = (before, trial) if before.loss <= trial.loss else (trial, before)
    was_near_an_end = False
    for _ in range(budget - spent):
        low, high = sorted((best.length, other.length))
        if (high - low) * reach < _NARROWEST:
            break
        length, margin = _cubic_minimum(best, other, low, high), 0.1 * (high - low)
        is_near_an_end = min(high - length, length - low) < margin
        if is_near_an_end and (was_near_an_end or length in (low, high)):
            length, is_near_an_end = min(max(length, low + margin), high - margin), False
        was_near_an_end, trial = is_near_an_end, attempt(length)
        if is_too_high(trial) or trial.loss >= best.loss:
            best, other = (best, trial) if best.loss <= trial.loss else (trial, best)
        elif is_flat(trial):
            return trial
        else:
            best, other = trial, best if trial.slope * (other.length - best.length) >= 0 else other
    return best
