"""The gradients of convolutions, as functions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

__all__ = ["conv1d_input", "conv1d_weight", "conv2d_input", "conv2d_weight", "conv3d_input", "conv3d_weight"]


def _pulled_back(convolve: Callable[[Tensor], Tensor], size: Any, grad_output: Tensor) -> Tensor:
    """A convolution is linear in each operand, so its gradient is the same at any point."""
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        point = grad_output.new_zeros(size, requires_grad=True)
        return torch.autograd.grad(convolve(point), point, grad_output, create_graph=differentiable)[0]


def _pair(convolve: Callable[..., Tensor]) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    def by_input(input_size: Any, weight: Tensor, grad_output: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return _pulled_back(lambda input: convolve(input, weight, None, *args, **kwargs), input_size, grad_output)

    def by_weight(input: Tensor, weight_size: Any, grad_output: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return _pulled_back(lambda weight: convolve(input, weight, None, *args, **kwargs), weight_size, grad_output)

    return by_input, by_weight


conv1d_input, conv1d_weight = _pair(torch.conv1d)
conv2d_input, conv2d_weight = _pair(torch.conv2d)
conv3d_input, conv3d_weight = _pair(torch.conv3d)
