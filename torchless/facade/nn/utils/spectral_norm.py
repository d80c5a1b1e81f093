"""Spectral normalisation through a forward pre-hook: a weight divided by its largest singular value."""

from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.utils import _reparametrize as shared


class SpectralNorm(shared.WeightHook):
    suffixes = ("_orig", "_u", "_v")

    def __init__(self, name: str = "weight", n_power_iterations: int = 1, dim: int = 0, eps: float = 1e-12) -> None:
        self.name, self.dim, self.eps = name, dim, eps
        self.n_power_iterations = shared.require_iterations(n_power_iterations)

    def compute_weight(self, module: Module, do_power_iteration: bool = False) -> Tensor:
        weight, u, v = (getattr(module, self.name + suffix) for suffix in self.suffixes)
        matrix = shared.as_matrix(weight, self.dim)
        if do_power_iteration:
            shared.power_iterate(matrix.t(), v, u, self.n_power_iterations, self.eps)
        return weight / shared.largest_singular_value(matrix, u, v)

    def __call__(self, module: Module, inputs: Any) -> None:
        setattr(module, self.name, self.compute_weight(module, module.training))


def spectral_norm(
    module: Module, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> Module:
    hook = SpectralNorm(name, n_power_iterations, shared.output_dim(module, dim), eps)
    weight = hook.attach(module)
    module.register_parameter(f"{name}_orig", weight)
    setattr(module, name, weight.data)
    for suffix, direction in zip("uv", shared.random_directions(shared.as_matrix(weight.data, hook.dim), eps)):
        module.register_buffer(f"{name}_{suffix}", direction)
    return module


def remove_spectral_norm(module: Module, name: str = "weight") -> Module:
    SpectralNorm.detach(module, name)
    return module
