"""One node for a linear layer, which PyTorch records as up to four: a view, a transpose, the matmul and a view."""

from __future__ import annotations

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

            def step(name: str, edges: list[Edge | None], layout: Layout, *rule: Any) -> Edge:
                made.append(node := graph.Rules(name, edges, [(None, *rule)]))
                return Edge(node, 0, layout)

            matrix = _as_matrix(input)
            if rows and input.rank != 2:
                rows = step("View", [rows], matrix, _reshaped, input.shape)
            columns = weight and step("T", [weight], strides.transposed(weight.layout, 0, 1), _transposed)
            edges, rules = [*bias, rows, columns], self.rules
            if rules is not None:
                ((function, (_, *saved)),) = rules
                rules = [(_of_matrices, [function, matrix.shape, *saved])]
            if input.rank == 2:
                self.edges, self.rules = edges, rules
            else:
                self.edges = [inner := step("Addmm" if bias else "Mm", edges, _as_matrix(result), None)]
                vars(inner.node).update(rules=rules, holds_tensors=self.holds_tensors)
                self.rules, self.holds_tensors = [(_reshaped, [inner.layout.shape])], False
            self._place(made)

    def _place(self, made: list[Node]) -> None:
        """Right before itself, also for the passes that are under way."""
        for steps, node in enumerate(made):
            node.sequence = self.sequence - (len(made) - steps) * math.ulp(self.sequence)
            for wanted in (running.wanted for running in graph.mode.passes if running.wanted is not None):
                if node.leads_to(wanted):
                    wanted.add(node)


def _as_matrix(layout: Layout) -> Layout:
    return packed((math.prod(layout.shape[:-1]), layout.shape[-1]), layout.dtype, layout.device)


def _reshaped(gradient: Tensor, shape: Shape) -> Tensor:
    return gradient.reshape(shape)


def _transposed(gradient: Tensor) -> Tensor:
    return gradient.t()


def _of_matrices(gradient: Tensor, wanted: Sequence[bool], function: Gradients, *arguments: Any) -> list[Any]:
    *others, for_weight = function(gradient, wanted, *arguments)
    return [*others, for_weight if for_weight is None else for_weight.t()]


def record_linear(result: Tensor, input: Tensor, weight: Tensor, bias: Tensor | None, function: Gradients) -> None:
    *_, for_input, for_weight = edges = graph.edges_to((input, weight) if bias is None else (bias, input, weight))
    layout = input._layout
    name = ("Mm", "Addmm", "UnsafeView", "View")[(bias is not None) + 2 * (layout.rank != 2)]
    node = LinearNode(name, edges, [(None, function, layout.shape, for_weight and input, for_input and weight)])
    node.layouts = layout, result._layout
    _, saved_input, saved_weight = node.rules[0][1]  # type: ignore[index]
    for saved in (saved_weight,) if layout.rank == 2 else (saved_weight, saved_input):
        if saved is not None:
            saved.source = None  # PyTorch saves a view of it, which does not follow its `.data`
    graph.set_history(result, node)
