"""Compares a function's gradients with finite differences."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any

from torchless.core.autograd.backward import _as_tuple, grad
from torchless.core.forms.registry import OPS
from torchless.core.tensor import Tensor
from torchless.errors import UnsupportedError


class GradcheckError(RuntimeError):
    """Backward and finite differences disagree."""


def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
) -> bool:
    """Checks every input that requires a gradient. The default tolerances suit float64."""
    jacobian = import_module("torch.autograd.functional").jacobian  # it needs the whole of torch

    inputs = _as_tuple(inputs)
    checked = [position for position, x in enumerate(inputs) if isinstance(x, Tensor) and x.requires_grad]
    if not checked:
        raise ValueError("gradcheck expects at least one input tensor to require gradient")
    for position in checked:

        def flat(x: Tensor, position: int = position) -> Tensor:
            outputs = _as_tuple(func(*inputs[:position], x, *inputs[position + 1 :]))
            if any(tensor.is_complex() for tensor in (x, *outputs)):
                raise UnsupportedError("gradcheck handles only real tensors. Wrap complex ones with view_as_real.")
            return OPS["torch.cat"]([output.reshape(-1) for output in outputs if output.requires_grad])

        point = inputs[position]
        nudges = point.new_full((point.numel(),), eps).diag().view(-1, *point.shape)
        numerical = OPS["torch.stack"]([(flat(point + h) - flat(point - h)).detach() / (2 * eps) for h in nudges], 1)
        analytical = jacobian(flat, point).reshape(numerical.shape)
        if not analytical.allclose(numerical.to(analytical.dtype), rtol, atol):
            if raise_exception:
                raise GradcheckError(
                    f"Jacobian mismatch for input {position},\nnumerical:{numerical}\nanalytical:{analytical}"
                )
            return False
    return True


def gradgradcheck(func: Callable[..., Any], inputs: Any, grad_outputs: Any = None, **options: Any) -> bool:
    """`gradcheck` of the function that backward computes."""
    inputs = _as_tuple(inputs)
    if grad_outputs is None:
        outputs = _as_tuple(func(*inputs))
        grad_outputs = [y.detach().clone().uniform_(-1, 1).requires_grad_() for y in outputs if y.requires_grad]

    def gradients(*arguments: Any) -> tuple[Tensor, ...]:
        points, seeds = arguments[: len(inputs)], arguments[len(inputs) :]
        outputs = [output for output in _as_tuple(func(*points)) if output.requires_grad]
        variables = [point for point in points if isinstance(point, Tensor) and point.requires_grad]
        return grad(outputs, variables, seeds, create_graph=True, materialize_grads=True)

    return gradcheck(gradients, (*inputs, *_as_tuple(grad_outputs)), **options)
