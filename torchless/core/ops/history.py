"""A tensor's autograd attributes."""

from torchless.core.autograd import backward, graph
from torchless.core.dispatch import op
from torchless.core.tensor import Tensor


@op("Tensor.requires_grad_")
def requires_grad_(input: Tensor, requires_grad: bool = True) -> Tensor:
    if _grad_fn(input) is not None:
        if not requires_grad:
            raise RuntimeError("you can only change requires_grad flags of leaf variables.")
    elif not requires_grad:
        input._history = None
    elif input.dtype._kind not in "fc":
        raise RuntimeError("only Tensors of floating point and complex dtype can require gradients")
    elif input._history is None:
        input._base = None
        graph.set_history(input, None)
    return input


def _grad_fn(tensor: Tensor) -> graph.Node | None:
    history = graph.history_of(tensor)
    return history and history.node


def _set_grad(tensor: Tensor, grad: Tensor | None) -> None:
    if tensor._history is not None:
        tensor._history.grad = grad


Tensor.requires_grad = property(graph.requires_grad, requires_grad_)
Tensor.grad_fn = property(_grad_fn)
Tensor.is_leaf = property(lambda tensor: _grad_fn(tensor) is None)
Tensor.grad = property(lambda tensor: tensor._history and tensor._history.grad, _set_grad)
Tensor.backward = backward.backward
