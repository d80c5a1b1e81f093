"""Einstein summation, as a sequence of batched matrix products."""

from __future__ import annotations

import itertools
import math
import string
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torchless.core.dispatch.traits import autocast
from torchless.core.forms.registry import op
from torchless.core.tensor import Tensor
from torchless.core.tensor.layout import Shape
from torchless.core.tensor.shape_caches import shape_cache

_LETTERS = string.ascii_uppercase + string.ascii_lowercase
Labels = tuple[int, ...]
"""One for each dimension: a letter's position, or a negative count from the end of an ellipsis."""


class _Equation(NamedTuple):
    terms: tuple[Labels, ...]
    output: Labels
    sizes: dict[int, int]

    def in_order(self, labels: Collection[int]) -> list[int]:
        """Those of the output first, as they come there."""
        return [label for label in self.output if label in labels] + sorted(set(labels).difference(self.output))


class _Term(NamedTuple):
    values: Tensor
    labels: Labels


def _labels(term: str, ellipsis_rank: int) -> Labels:
    before, ellipsis, after = term.partition("...")
    if stray := [letter for letter in before + after if letter not in _LETTERS]:
        raise RuntimeError(f"einsum(): found '{stray[0]}' in '{term}'; subscripts must be in [a-zA-Z], or one ellipsis")
    covered = range(-ellipsis_rank, 0) if ellipsis else ()
    return (*map(_LETTERS.index, before), *covered, *map(_LETTERS.index, after))


def _sizes(terms: Sequence[Labels], shapes: Sequence[Shape]) -> dict[int, int]:
    sizes: dict[int, int] = {}
    for number, (labels, shape) in enumerate(zip(terms, shapes, strict=True)):
        if len(labels) != len(shape):
            raise RuntimeError(
                f"einsum(): the number of subscripts in the equation ({len(labels)}) does not match the number of "
                f"dimensions ({len(shape)}) for operand {number}"
            )
        for label, size in zip(labels, shape, strict=True):
            if sizes.get(label, 1) == 1:
                sizes[label] = size
            if size != shape[labels.index(label)] or size not in (1, sizes[label]):
                raise RuntimeError(
                    f"einsum(): subscript {_LETTERS[label] if label >= 0 else '...'} has size {size} for operand "
                    f"{number} which does not broadcast with previously seen size {sizes[label]}"
                )
    return sizes


@shape_cache
def _parse(equation: str, shapes: tuple[Shape, ...]) -> _Equation:
    left, arrow, right = equation.replace(" ", "").partition("->")
    written = left.split(",")
    if len(written) != len(shapes):
        raise RuntimeError(f"einsum(): the equation has {len(written)} operands, but {len(shapes)} were provided")
    terms = tuple(_labels(term, len(shape) - len(term) + 3) for term, shape in zip(written, shapes, strict=True))
    sizes, uses = _sizes(terms, shapes), sum(terms, ())
    if not arrow:
        return _Equation(terms, tuple(label for label in sorted(sizes) if label < 0 or uses.count(label) == 1), sizes)
    output = _labels(right, sum(label < 0 for label in sizes))
    if len(set(output)) != len(output) or not sizes.keys() >= set(output):
        raise RuntimeError(f"einsum(): each subscript of the output '{right}' must appear once, and in some operand")
    return _Equation(terms, output, sizes)


def _simplified(values: Tensor, labels: Labels, sizes: dict[int, int]) -> _Term:
    """With diagonals for repeated labels, and without the dimensions that broadcast."""
    while repeated := [label for label in labels if labels.count(label) > 1]:
        first = labels.index(repeated[0])
        pair = first, labels.index(repeated[0], first + 1)
        values = values.diagonal(0, *pair)
        labels = (*(label for dim, label in enumerate(labels) if dim not in pair), repeated[0])
    broadcast = [dim for dim, label in enumerate(labels) if values.shape[dim] != sizes[label]]
    kept = tuple(label for dim, label in enumerate(labels) if dim not in broadcast)
    return _Term(values.squeeze(broadcast) if broadcast else values, kept)


def _summed(term: _Term, needed: set[int], equation: _Equation, dtype: Any = None) -> _Term:
    order = equation.in_order(term.labels)
    if not (dims := [dim for dim, label in enumerate(order) if label not in needed]):
        return term
    return _Term(_arranged(term, order).sum(dims, dtype=dtype), tuple(label for label in order if label in needed))


def _arranged(term: _Term, order: Sequence[int]) -> Tensor:
    return term.values.permute([term.labels.index(label) for label in order])


def _broadcastable(term: _Term, order: Sequence[int]) -> Tensor:
    values = _arranged(term, [label for label in order if label in term.labels])
    return values[tuple(slice(None) if label in term.labels else None for label in order)]


def _contracted(first: _Term, second: _Term, needed: set[int], equation: _Equation) -> _Term:
    """The result has the strides that PyTorch gives it."""
    sizes, order = equation.sizes, equation.in_order({*first.labels, *second.labels})
    depth = [label for label in order if label in first.labels and label in second.labels and label not in needed]
    # The operands of a matrix product must keep one dtype.
    first = _summed(first, needed.union(depth), equation, first.values.dtype if depth else None)
    second = _summed(second, needed.union(depth), equation, second.values.dtype if depth else None)
    kept = [label for label in order if label in needed]
    if math.prod(sizes[label] for label in depth) == 1:
        left, right = (_broadcastable(term, [*kept, *depth]) for term in (first, second))
        return _Term((left * right)[(..., *[0] * len(depth))] if depth else left * right, tuple(kept))
    batch = [label for label in kept if label in first.labels and label in second.labels]
    rows = [label for label in kept if label not in second.labels]
    columns = [label for label in kept if label not in first.labels]
    if rows and columns and kept.index(columns[-1]) < kept.index(rows[0]):
        first, second, rows, columns = second, first, columns, rows

    def grouped(term: _Term, *groups: list[int]) -> Tensor:
        order = list(itertools.chain(*groups))
        return _arranged(term, order).reshape([math.prod(sizes[label] for label in group) for group in groups])

    left, right = grouped(first, batch, rows, depth), grouped(second, batch, depth, columns)
    product, labels = left.bmm(right), (*batch, *rows, *columns)
    return _Term(product.view([sizes[label] for label in labels]), labels)


def _needed_after(pair: tuple[int, int], terms: list[_Term], equation: _Equation) -> set[int]:
    return set(equation.output).union(*(term.labels for at, term in enumerate(terms) if at not in pair))


def _next_pair(terms: list[_Term], equation: _Equation) -> tuple[int, int]:
    """The two terms whose product is smallest."""

    def size(pair: tuple[int, int]) -> int:
        labels = _needed_after(pair, terms, equation) & {*terms[pair[0]].labels, *terms[pair[1]].labels}
        return math.prod(equation.sizes[label] for label in labels)

    return (0, 1) if len(terms) == 2 else min(itertools.combinations(range(len(terms)), 2), key=size)


def _from_sublists(arguments: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    def spelled(sublist: Sequence[Any]) -> str:
        if not all(item is Ellipsis or item in range(len(_LETTERS)) for item in sublist):
            raise ValueError("einsum(): subscript in subscript list is not within the valid range [0, 52)")
        return "".join("..." if item is Ellipsis else _LETTERS[item] for item in sublist)

    equation = ",".join(map(spelled, arguments[1::2]))
    if len(arguments) % 2:
        return f"{equation}->{spelled(arguments[-1])}", arguments[:-1:2]
    return equation, arguments[::2]


def _contracts(equation: Any, *operands: Any) -> bool:
    if not isinstance(equation, str):
        return True
    terms, arrow, output = equation.partition("->")
    shared = {label for label in terms if label.isalpha() and sum(label in term for term in terms.split(",")) > 1}
    return bool(shared - set(output) if arrow else shared)


@op("torch.einsum")
@autocast("narrow", cpu_if=_contracts)
def einsum(*args: Any) -> Tensor:
    if len(args) < 2:
        raise ValueError("einsum(): it takes an equation and then one or more operands")
    text, operands = _from_sublists(args) if isinstance(args[0], Tensor) else (args[0], args[1:])
    if len(operands) == 1 and isinstance(operands[0], tuple | list):
        operands = operands[0]
    if not all(isinstance(operand, Tensor) for operand in operands):
        raise TypeError("einsum(): every operand must be a Tensor")
    equation = _parse(text, tuple(operand._layout.shape for operand in operands))
    terms = [_simplified(*term, equation.sizes) for term in zip(operands, equation.terms, strict=True)]
    while len(terms) > 1:
        first, second = pair = _next_pair(terms, equation)
        needed = _needed_after(pair, terms, equation)
        terms[first] = _contracted(terms[first], terms.pop(second), needed, equation)
    return _arranged(_summed(terms[0], set(equation.output), equation), equation.output)
