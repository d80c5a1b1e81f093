"""The normal distribution's counterpart on the circle."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.distributions._family import Family, forwarded
from torch.distributions.utils import Shape


class VonMises(Family):
    arg_constraints = {"loc": constraints.real, "concentration": constraints.positive}
    support = constraints.real
    loc: Tensor
    concentration: Tensor
    mean = mode = forwarded("loc")

    def __init__(self, loc: Any, concentration: Any, validate_args: bool | None = None) -> None:
        self._broadcast(validate_args, loc=loc, concentration=concentration)

    @property
    def variance(self) -> Tensor:
        return 1 - torch.special.i1e(self.concentration) / torch.special.i0e(self.concentration)

    def _draw(self, sample_shape: Shape) -> Tensor:
        """By Best and Fisher's rejection from a wrapped Cauchy distribution (1979)."""
        kappa, shape = self.concentration.double(), self._extended_shape(sample_shape)
        tau = 1 + (1 + 4 * kappa**2).sqrt()
        rho = (tau - (2 * tau).sqrt()) / (2 * kappa)
        r = ((rho + 1 / rho) / 2).where(kappa >= 1e-5, kappa + 1 / kappa)
        angle = kappa.new_full(shape, math.inf)
        while angle.isinf().any():
            turn, level, side = kappa.new_empty((3, *shape)).uniform_()
            z = (math.pi * turn).cos()
            cosine = (1 + r * z) / (r + z)
            c = kappa * (r - cosine)
            angle = ((side - 0.5).sign() * cosine.acos()).where(c * (1 - c).exp() >= level, angle)
        return ((angle + self.loc + math.pi) % math.tau - math.pi).to(self.loc.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        kappa = self.concentration
        return kappa * ((self._checked(value) - self.loc).cos() - 1) - (math.tau * torch.special.i0e(kappa)).log()
