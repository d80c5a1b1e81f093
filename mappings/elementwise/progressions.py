"""Evenly spaced values as functions of their position. Roundings follow PyTorch's, which schedulers can see."""

from collections.abc import Callable

from tinygrad import UOp

Rounding = Callable[[UOp], UOp]


def progression(position: UOp, start: UOp, step: UOp) -> UOp:
    return position.cast(step.dtype) * step + start


def progression_in_vectors(position: UOp, start: UOp, step: UOp, covered: UOp, lanes: int, rounded: Rounding) -> UOp:
    """Below `covered`, the first value of each vector is rounded, and the others are steps from that."""
    lane = (position < covered).where(position & (lanes - 1), 0)
    return progression(lane, rounded(progression(position - lane, start, step)), step)


def from_nearer_end(position: UOp, last: UOp, start: UOp, end: UOp, step: UOp, rounded: Rounding) -> UOp:
    early = position + position < last
    distance = rounded(early.where(position, position - last).cast(step.dtype))
    return rounded(distance * step) + early.where(start, end)
