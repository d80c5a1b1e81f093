"""One node for a linear layer, which PyTorch records as up to four: a view, a transpose, the matmul and a view."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from torchless.core.autograd import graph
from torchless.core.autograd.nodes import Edge, Node
from torchless.core.tensor import Tensor, strides
from torchless.core.tensor.layout import Layout, Shape, packed
from torchless.engine.environment import fork_safe_lock

Gradients = Callable[..., list[Any]]
"""Takes the result's gradient, which edges want one, the input's shape, the input and the weight."""

_LABELS = [graph.label(name) for name in ("Mm", "Addmm", "UnsafeView", "View")]
_expanding = fork_safe_lock()


class LinearNode(graph.Rules):
    """Its edges lead to the bias if there is one, the input and the weight."""

    layouts: tuple[Layout, Layout] | None = None  # of the input and the result, until it is expanded

    def expand(self) -> None:
        with _expanding:
            if self.layouts is None:
                return
            (input, result), self.layouts = self.layouts, None
            *bias, rows, weight = self.edges
            made: list[Node] = []

            def step(name: str, edges: list[Edge | None], layout: Layout, rule: Any, *saved: Any) -> Edge:
                made.append(node := graph.Rules(graph.label(name), edges, rule, saved))
                return Edge(node, 0, layout)

            matrix = _as_matrix(input)
            if rows and input.rank != 2:
                rows = step("View", [rows], matrix, _reshaped, input.shape)
            columns = weight and step("T", [weight], strides.transposed(weight.layout, 0, 1), _transposed)
            edges, rule = [*bias, rows, columns], functools.partial(_of_matrices, self.rules)
            saved = self.saved and [matrix.shape, *self.saved[1:]]
            if input.rank == 2:
                self.edges, self.rules, self.saved = edges, rule, saved
            else:
                self.edges = [inner := step("Addmm" if bias else "Mm", edges, _as_matrix(result), rule)]
                vars(inner.node).update(saved=saved, held=self.held, form=graph.JOINT)
                self.rules, self.saved, self.held, self.form = _reshaped, [inner.layout.shape], (), graph.SEPARATE
            self._place(made)

    def _place(self, made: list[Node]) -> None:
        """Right before itself, also for the passes that are under way."""
        for steps, node in enumerate(made):
            node.sequence = self.sequence - (len(made) - steps) * math.ulp(self.sequence)
        for running in graph.mode.passes:
            running.admit(made)


def _as_matrix(layout: Layout) -> Layout:
    return packed((math.prod(layout.shape[:-1]), layout.shape[-1]), layout.dtype, layout.device)


def _reshaped(gradient: Tensor, shape: Shape) -> Tensor:
    return gradient.reshape(shape)


def _transposed(gradient: Tensor) -> Tensor:
    return gradient.t()


def _of_matrices(function: Gradients, gradient: Tensor, wanted: Sequence[bool], *arguments: Any) -> list[Any]:
    *others, for_weight = function(gradient, wanted, *arguments)
    return [*others, for_weight if for_weight is None else for_weight.t()]


def linear_node(input: Tensor, weight: Tensor, bias: Tensor | None, function: Gradients) -> LinearNode:
    """It comes before the result, as in PyTorch, so that a checkpoint's second run can stop without computing that."""
    for_weight, for_input, layout = graph.edge_to(weight), graph.edge_to(input), input._layout
    edges = (for_input, for_weight) if bias is None else (graph.edge_to(bias), for_input, for_weight)
    saved: list[Any] = [layout.shape, for_weight and input, for_input and weight]
    held = (1, 2) if for_weight and for_input else (1,) if for_weight else (2,) if for_input else ()
    node = LinearNode(_LABELS[(bias is not None) + 2 * (layout.rank != 2)], edges, function, saved, held)
    node.form = graph.JOINT
    # PyTorch saves views of these, which do not follow their `.data`.
    if for_input:
        saved[2].source = None
    if for_weight and layout.rank != 2:
        saved[1].source = None
    return node
