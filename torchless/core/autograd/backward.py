"""Runs the recorded graph backward."""

import heapq
from collections.abc import Iterator, Sequence

from torchless.core.autograd import graph
from torchless.core.autograd.graph import Edge, Leaf, Node
from torchless.core.layout import Layout
from torchless.core.tensor import Tensor


def _fit(gradient: Tensor, layout: Layout) -> Tensor:
    if gradient._layout.shape != layout.shape:
        gradient = (
            gradient.sum_to_size(layout.shape) if gradient.ndim >= len(layout.shape) else gradient.expand(layout.shape)
        )
    if gradient.dtype.is_complex and not layout.dtype.is_complex:
        gradient = gradient.real
    return gradient.to(layout.device, layout.dtype)


def leaf_gradients(roots: Sequence[tuple[Edge, Tensor]], retain_graph: bool) -> Iterator[tuple[Tensor, Tensor]]:
    """Each leaf that the roots depend on, with its gradient."""
    waiting: dict[Node, list[Tensor | None]] = {}
    latest_first: list[tuple[int, Node]] = []

    def send(edge: Edge, gradient: Tensor) -> None:
        if edge.node not in waiting:
            waiting[edge.node] = [None] * edge.node.outputs
            heapq.heappush(latest_first, (-edge.node.sequence, edge.node))
        gradient, earlier = _fit(gradient, edge.layout), waiting[edge.node][edge.output]
        waiting[edge.node][edge.output] = gradient if earlier is None else earlier + gradient

    for root in roots:
        send(*root)
    while latest_first:
        node = heapq.heappop(latest_first)[1]
        gradients = waiting.pop(node)
        if isinstance(node, Leaf) and gradients[0] is not None:
            yield node.variable, gradients[0]
            continue
        for edge, gradient in zip(node.edges, node.apply(gradients), strict=True):
            if edge is not None and gradient is not None:
                send(edge, gradient)
        if not retain_graph:
            node.release()


def backward(
    tensor: Tensor, gradient: Tensor | None = None, retain_graph: bool | None = None, create_graph: bool = False
) -> None:
    if (edge := graph.edge_to(tensor)) is None:
        raise RuntimeError("element 0 of tensors does not require grad and does not have a grad_fn")
    if gradient is None and tensor.numel() != 1:
        raise RuntimeError("grad can be implicitly created only for scalar outputs")
    seed = tensor.new_ones(tensor.shape) if gradient is None else gradient
    with graph.grad_enabled(create_graph):
        for variable, found in leaf_gradients([(edge, seed)], create_graph if retain_graph is None else retain_graph):
            variable.grad = found.clone() if variable.grad is None else variable.grad + found
