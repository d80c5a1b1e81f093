"""What the hook-based and the parametrization-based weight and spectral norms share."""

from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn import functional as F
from torch.nn.modules.conv import _ConvTransposeNd


class WeightHook:
    """A forward pre-hook that recomputes the attribute `name` from tensors named with `suffixes`."""

    name: str
    suffixes: ClassVar[tuple[str, ...]]

    def compute_weight(self, module: Module) -> Tensor:
        raise NotImplementedError

    def __call__(self, module: Module, inputs: Any) -> None:
        setattr(module, self.name, self.compute_weight(module))

    @classmethod
    def find(cls, module: Module, name: str) -> tuple[int, Self] | None:
        hooks = module._forward_pre_hooks.items()
        return next(((key, hook) for key, hook in hooks if isinstance(hook, cls) and hook.name == name), None)

    def attach(self, module: Module) -> Parameter:
        """Register the hook, and take the parameter that it replaces out of `module`."""
        if self.find(module, self.name):
            raise RuntimeError(f"Cannot register two {type(self).__name__} hooks on the same parameter {self.name}")
        weight = getattr(module, self.name)
        if torch.nn.parameter.is_lazy(weight):
            raise ValueError("The module has uninitialized parameters. Run a forward pass first.")
        del module._parameters[self.name]
        module.register_forward_pre_hook(self)
        return weight

    @classmethod
    def detach(cls, module: Module, name: str) -> None:
        if (found := cls.find(module, name)) is None:
            raise ValueError(f"{cls.__name__} of '{name}' not found in {module}")
        key, hook = found
        weight = hook.compute_weight(module).detach()
        for suffix in ("", *cls.suffixes):
            delattr(module, name + suffix)
        del module._forward_pre_hooks[key]
        module.register_parameter(name, Parameter(weight))


def output_dim(module: Module, dim: int | None) -> int:
    return int(isinstance(module, _ConvTransposeNd)) if dim is None else dim


def as_matrix(weight: Tensor, dim: int) -> Tensor:
    return weight.movedim(dim, 0).reshape(weight.shape[dim], -1)


def random_directions(matrix: Tensor, eps: float) -> list[Tensor]:
    return [F.normalize(matrix.new_empty(size).normal_(0, 1), dim=0, eps=eps) for size in matrix.shape]


def power_iterate(matrix: Tensor, left: Tensor, right: Tensor, steps: int, eps: float) -> None:
    """Move `left` and `right` towards the first singular vectors, in place and `left` first."""
    with torch.no_grad():
        for _ in range(steps):
            left.copy_(F.normalize(matrix @ right, dim=0, eps=eps))
            right.copy_(F.normalize(left @ matrix, dim=0, eps=eps))


def largest_singular_value(matrix: Tensor, left: Tensor, right: Tensor) -> Tensor:
    # The copies let a later forward pass iterate further before this one's backward pass has run.
    return (left.clone() * (matrix @ right.clone())).sum()


def require_iterations(count: int) -> int:
    if count <= 0:
        raise ValueError(f"Expected n_power_iterations to be positive, but got n_power_iterations={count}")
    return count
