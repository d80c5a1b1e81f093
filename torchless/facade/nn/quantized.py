"""The arithmetic of a model that is ready to be quantised, and is still in floating point."""

from typing import Any

import torch
from torch import Tensor, nn


class FloatFunctional(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.activation_post_process = nn.Identity()

    def add(self, x: Tensor, y: Any) -> Tensor:
        return self.activation_post_process(x + y)

    def mul(self, x: Tensor, y: Any) -> Tensor:
        return self.activation_post_process(x * y)

    def matmul(self, x: Tensor, y: Tensor) -> Tensor:
        return self.activation_post_process(x @ y)

    def cat(self, x: list[Tensor], dim: int = 0) -> Tensor:
        return self.activation_post_process(torch.cat(x, dim))

    def add_relu(self, x: Tensor, y: Tensor) -> Tensor:
        return self.activation_post_process((x + y).relu())

    add_scalar, mul_scalar = add, mul
