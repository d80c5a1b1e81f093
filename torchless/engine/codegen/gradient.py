"""Differentiates an expression over single values, by tinygrad's rules and the mappings' own."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence

from tinygrad import UOp, dtypes
from tinygrad.mixin.gradient import pm_gradient
from tinygrad.uop.ops import Ops

OwnRules = Mapping[UOp, tuple[Sequence[UOp], Callable[..., Sequence[UOp | None]]]]
"""For a value: its inputs, and `rule(gradient, value, *inputs)`, which gives a gradient for each."""

_serial = itertools.count()


def distinct(value: UOp) -> UOp:
    """The same value as a node of its own, so that `x * x` has two inputs to differentiate by."""
    return UOp(Ops.NOOP, value.dtype, (value,), arg=next(_serial))


def straight_through(value: UOp, rounded: UOp) -> UOp:
    """`rounded`, with the gradient of `value`."""
    return UOp(Ops.NOOP, value.dtype, (rounded, value))


def depends_on(values: Sequence[UOp], leaf: UOp) -> bool:
    return any(leaf in value.toposort() for value in values)


def pull_back(
    seeds: Sequence[tuple[UOp, UOp]], targets: Sequence[UOp], own_rules: OwnRules, stand_ins: Mapping[UOp, UOp]
) -> list[UOp]:
    """Gradients of `targets`, given (output, gradient) pairs. Own rules see a value's stand-in in its place."""

    def inputs(node: UOp) -> Sequence[UOp]:
        if node in own_rules:
            return own_rules[node][0]
        if node.op is Ops.NOOP:
            return node.src[-1:]
        # A tagged node was emitted before this op began.
        return () if node.op is Ops.DETACH or node.tag is not None or not dtypes.is_float(node.dtype) else node.src

    reaches: dict[UOp, bool] = {}  # in topological order

    def visit(node: UOp) -> bool:
        if node not in reaches:
            reaches[node] = node in targets or sum(map(visit, inputs(node))) > 0
        return reaches[node]

    gradients: dict[UOp, UOp] = {}

    def add(node: UOp, gradient: UOp | None) -> None:
        if gradient is not None and visit(node):
            gradients[node] = gradients[node] + gradient if node in gradients else gradient

    for output, gradient in seeds:
        add(output, gradient)
    for node in reversed(list(reaches)):
        if node in gradients and node not in targets:
            if node.op is Ops.NOOP:
                parts: Sequence[UOp | None] = [gradients[node]]
            elif node in own_rules:
                parts = own_rules[node][1](gradients[node], stand_ins.get(node, node), *inputs(node))
            else:
                parts = pm_gradient.rewrite(node, ctx=gradients[node])
            for source, part in zip(inputs(node), parts, strict=True):
                add(source, part)
    return [gradients.get(target, target.const_like(0)) for target in targets]
