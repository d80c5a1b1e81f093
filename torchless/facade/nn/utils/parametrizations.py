"""Ready-made parametrizations: weight normalisation, spectral normalisation and orthogonality."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn import functional as F
from torch.nn.utils import _reparametrize as shared
from torch.nn.utils.parametrize import register_parametrization

__all__ = ["orthogonal", "spectral_norm", "weight_norm"]

_WARM_UP_ITERATIONS = 15


def _tensor_named(module: Module, name: str) -> Tensor:
    if not isinstance(tensor := getattr(module, name, None), Tensor):
        raise ValueError(f"Module '{module}' has no parameter or buffer with name '{name}'")
    return tensor


class _WeightNorm(Module):
    def __init__(self, dim: int | None = 0) -> None:
        super().__init__()
        self.dim = -1 if dim is None else dim

    def forward(self, weight_g: Tensor, weight_v: Tensor) -> Tensor:
        return torch._weight_norm(weight_v, weight_g, self.dim)

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return torch.norm_except_dim(weight, 2, self.dim), weight


def weight_norm(module: Module, name: str = "weight", dim: int | None = 0) -> Module:
    def rename_hook_based_keys(state_dict: dict[str, Any], prefix: str, *unused: Any) -> None:
        keys = f"{prefix}{name}_g", f"{prefix}{name}_v"
        if all(key in state_dict for key in keys):
            for index, key in enumerate(keys):
                state_dict[f"{prefix}parametrizations.{name}.original{index}"] = state_dict.pop(key)

    register_parametrization(module, name, _WeightNorm(dim), unsafe=True)
    module._register_load_state_dict_pre_hook(rename_hook_based_keys)
    return module


class _SpectralNorm(Module):
    def __init__(self, weight: Tensor, n_power_iterations: int = 1, dim: int = 0, eps: float = 1e-12) -> None:
        super().__init__()
        self.dim, self.eps, self.n_power_iterations = dim, eps, shared.require_iterations(n_power_iterations)
        if weight.dim() > 1:
            matrix = shared.as_matrix(weight.detach(), dim)
            for name, direction in zip(("_u", "_v"), shared.random_directions(matrix, eps)):
                self.register_buffer(name, direction)
            shared.power_iterate(matrix, self._u, self._v, _WARM_UP_ITERATIONS, eps)

    def forward(self, weight: Tensor) -> Tensor:
        if weight.dim() == 1:
            return F.normalize(weight, dim=0, eps=self.eps)
        matrix = shared.as_matrix(weight, self.dim)
        if self.training:
            shared.power_iterate(matrix, self._u, self._v, self.n_power_iterations, self.eps)
        return weight / shared.largest_singular_value(matrix, self._u, self._v)

    def right_inverse(self, value: Tensor) -> Tensor:
        return value


def spectral_norm(
    module: Module, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> Module:
    norm = _SpectralNorm(_tensor_named(module, name), n_power_iterations, shared.output_dim(module, dim), eps)
    return register_parametrization(module, name, norm)


def _orthonormalize(matrix: Tensor) -> Tensor:
    q, r = torch.linalg.qr(matrix)
    return q * r.diagonal(dim1=-2, dim2=-1).sgn().unsqueeze(-2)


class _Orthogonal(Module):
    """Maps the lower triangle of a tall matrix to orthonormal columns; a wide one is handled transposed."""

    def __init__(self, weight: Tensor, orthogonal_map: str, *, use_trivialization: bool = True) -> None:
        super().__init__()
        self.shape, self.orthogonal_map = weight.shape, orthogonal_map
        if use_trivialization:
            self.register_buffer("base", None)

    def _tall(self, matrix: Tensor) -> Tensor:
        return matrix.mT if self.shape[-2] < self.shape[-1] else matrix

    def forward(self, free: Tensor) -> Tensor:
        free = self._tall(free)
        rows, columns = free.shape[-2:]
        if self.orthogonal_map == "householder":
            reflectors = free.tril(-1)
            q = torch.linalg.householder_product(reflectors, 2 / (1 + reflectors.square().sum(-2)))
            q = q * free.diagonal(dim1=-2, dim2=-1).int().unsqueeze(-2)  # signs, which are not trained
        else:
            lower = F.pad(free.tril(), (0, rows - columns))
            skew = lower - lower.mH
            eye = torch.eye(rows, dtype=skew.dtype, device=skew.device)
            cayley = self.orthogonal_map == "cayley"
            q = (torch.linalg.solve(eye - skew / 2, eye + skew / 2) if cayley else skew.matrix_exp())[..., :columns]
        return self._tall(self.base @ q if hasattr(self, "base") else q)

    def right_inverse(self, weight: Tensor) -> Tensor:
        if weight.shape != self.shape:
            raise ValueError(f"Expected a tensor of shape {self.shape}. Got a tensor of shape {weight.shape}.")
        q = self._tall(weight)
        if hasattr(self, "base"):
            self.base = self._completed(q)
            free = torch.zeros_like(q)
            free.diagonal(dim1=-2, dim2=-1).fill_(-1)
        elif self.orthogonal_map == "householder":
            free, scales = torch.geqrf(q)
            signs = free.diagonal(dim1=-2, dim2=-1)
            signs.copy_(torch.where(scales == 0, -signs.sign(), signs.sign()))
        else:
            raise NotImplementedError(
                "Cannot assign to the matrix exponential or the Cayley map without trivialization."
            )
        return self._tall(free)

    @staticmethod
    def _completed(q: Tensor) -> Tensor:
        """A square orthogonal matrix that starts with the columns of `q`, as nearly as it can."""
        *batch, rows, columns = q.shape
        if rows > columns:
            return _orthonormalize(
                torch.cat([q, torch.randn(*batch, rows, rows - columns, dtype=q.dtype, device=q.device)], -1)
            )
        eye = torch.eye(rows, dtype=q.dtype, device=q.device)
        return (
            q.clone()
            if torch.allclose(q.mH @ q, eye, atol=10 * rows * torch.finfo(q.dtype).eps)
            else _orthonormalize(q)
        )


def orthogonal(
    module: Module, name: str = "weight", orthogonal_map: str | None = None, *, use_trivialization: bool = True
) -> Module:
    weight = _tensor_named(module, name)
    if weight.dim() < 2:
        raise ValueError(f"Only matrices can be orthogonal, and {name} has {weight.dim()} dimensions.")
    if orthogonal_map is None:
        orthogonal_map = "matrix_exp" if weight.shape[-2] == weight.shape[-1] or weight.is_complex() else "householder"
    if orthogonal_map not in ("matrix_exp", "cayley", "householder"):
        raise ValueError(
            f'orthogonal_map has to be one of "matrix_exp", "cayley", "householder". Got: {orthogonal_map}'
        )
    if orthogonal_map == "householder" and weight.is_complex():
        raise ValueError("The householder parametrization does not support complex tensors.")
    mapping = _Orthogonal(weight, orthogonal_map, use_trivialization=use_trivialization)
    return register_parametrization(module, name, mapping, unsafe=True)
