"""Cholesky factors of correlation matrices, after Lewandowski, Kurowicka and Joe (2009)."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.distributions._family import Family
from torch.distributions.beta import Beta
from torch.distributions.utils import Shape, _standard_normal, broadcast_all


class LKJCholesky(Family):
    arg_constraints = {"concentration": constraints.positive}
    support = constraints.corr_cholesky

    def __init__(self, dim: int, concentration: Any = 1.0, validate_args: bool | None = None) -> None:
        if dim < 2:
            raise ValueError(f"dim must be at least 2, not {dim}")
        self.dim, (self.concentration,) = dim, broadcast_all(concentration)
        super().__init__(self.concentration.shape, (dim, dim), validate_args)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        """By the onion method: left of the diagonal, a row has a random direction and a random length."""
        eta = self.concentration.detach().unsqueeze(-1)
        earlier = (torch.arange(self.dim).to(eta) - 1).clamp(min=0)
        squared_length = Beta(earlier + 0.5, eta + (self.dim - 2 - earlier) / 2).sample(sample_shape)
        noise = _standard_normal(self._extended_shape(sample_shape), eta.dtype, eta.device).tril(-1)
        left = (noise * (squared_length / noise.square().sum(-1)).sqrt().unsqueeze(-1)).tril(-1)
        return left + (1 - left.square().sum(-1)).clamp(min=torch.finfo(eta.dtype).tiny).sqrt().diag_embed()

    def log_prob(self, value: Tensor) -> Tensor:
        eta, rows = self.concentration, self.dim - 1
        powers = 2 * eta.unsqueeze(-1) + torch.arange(rows - 3, -3, -1).to(eta)
        density = (powers * self._checked(value).diagonal(0, -2, -1)[..., 1:].log()).sum(-1)
        shape = eta + rows / 2
        return density + rows * (shape.lgamma() - math.log(math.pi) / 2) - (shape - 0.5).mvlgamma(rows)
