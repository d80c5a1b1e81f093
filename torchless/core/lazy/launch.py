"""The one function through which every kernel starts, and the only code that knows the order of its arguments."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torchless.core.lazy.observing import current, observers
from torchless.core.tensor import Tensor, wrap
from torchless.core.tensor.layout import Layout
from torchless.engine.runtime.device import Launch


def start(plan: Launch, *operands: Any) -> None:
    """Run a plan on its tensors and numbers, outputs first. Deferred tensors are computed first.

    The plan has fixed the layouts, so of each tensor only the storage and the offset count.
    """
    values: list[Any] = []
    for operand in operands:
        if isinstance(operand, Tensor):
            storage = operand._storage
            values += (storage.block or storage.materialise()).handle, operand._offset
        else:
            values.append(operand)
    if not observers or (observer := current()) is None or observer.launched(plan, operands):
        plan(*values)


def start_unary(plan: Launch, new: Tensor, input: Tensor) -> None:
    """`start` for a result fresh from `allocated`, without the loop that would add a tenth to a small op."""
    if observers or (block := input._storage.block) is None:
        return start(plan, new, input)
    plan(new._storage.block.handle, 0, block.handle, input._offset)  # type: ignore[union-attr]


def start_binary(plan: Launch, new: Tensor, input: Tensor, other: Tensor) -> None:
    if observers or (first := input._storage.block) is None or (second := other._storage.block) is None:
        return start(plan, new, input, other)
    plan(new._storage.block.handle, 0, first.handle, input._offset, second.handle, other._offset)  # type: ignore[union-attr]


def start_with_number(plan: Launch, new: Tensor, input: Tensor, number: Any) -> None:
    if observers or (block := input._storage.block) is None:
        return start(plan, new, input, number)
    plan(new._storage.block.handle, 0, block.handle, input._offset, number)  # type: ignore[union-attr]


def start_copies(
    plans: Sequence[Launch | None], new: Tensor, places: Sequence[Any], parts: Sequence[Tensor]
) -> Sequence[int]:
    """`start_unary` for each part, into the offset that ends its place. Returns the positions of those left to do."""
    if observers or (target := new._storage.block) is None:
        return range(len(parts))
    handle, left = target.handle, []
    for at, part in enumerate(parts):
        if (plan := plans[at]) is not None and (block := part._storage.block) is not None:
            plan(handle, places[at][1], block.handle, part._offset)
        else:
            left.append(at)
    return left


def start_each(launches: Iterable[tuple[Launch, Sequence[Tensor]]], tensors: Sequence[Tensor], *numbers: Any) -> None:
    """`start` for each plan, on its own tensors and then on these tensors and numbers, which no launch writes."""
    blocks = [each._storage.materialise() for each in tensors]
    shared = [value for block, each in zip(blocks, tensors) for value in (block.handle, each._offset)] + [*numbers]
    for plan, row in launches:
        if observers:
            start(plan, *row, *tensors, *numbers)
            continue
        values: list[Any] = []
        for tensor in row:
            values += (tensor._storage.block or tensor._storage.materialise()).handle, tensor._offset
        plan(*values, *shared)


def start_on_parts(plan: Launch, tensors: Sequence[Tensor], parts: Sequence[tuple[int, Layout, int]]) -> None:
    """`start` for views, without making them. A part has its tensor's position, its layout and its offset in that."""
    if observers:
        return start(plan, *[wrap(tensors[at]._storage, layout, tensors[at]._offset + by) for at, layout, by in parts])
    values: list[Any] = []
    for at, _, by in parts:
        storage = (tensor := tensors[at])._storage
        values += (storage.block or storage.materialise()).handle, tensor._offset + by
    plan(*values)


class Place(NamedTuple):
    """A tensor operand of a recorded launch. `slot` stands for whichever storage a replay will use."""

    slot: Any
    offset: int


def arguments_of(operands: Sequence[Any]) -> tuple[list[Any], list[tuple[int, Any]]]:
    """What `start` would give the plan, and the positions there that wait for a slot's handle."""
    values: list[Any] = []
    blanks = []
    for operand in operands:
        if type(operand) is Place:
            blanks.append((len(values), operand.slot))
            values += (None, operand.offset)
        else:
            values.append(operand)
    return values, blanks
