"""The distribution of excesses over a threshold. With a concentration of zero it is exponential."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.distributions._family import Family, forwarded
from torch.distributions.utils import Shape


class GeneralizedPareto(Family):
    arg_constraints = {"loc": constraints.real, "scale": constraints.positive, "concentration": constraints.real}
    has_rsample = True
    loc: Tensor
    scale: Tensor
    concentration: Tensor
    mode = forwarded("loc")

    def __init__(self, loc: Any, scale: Any, concentration: Any, validate_args: bool | None = None) -> None:
        self._broadcast(validate_args, loc=loc, scale=scale, concentration=concentration)

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        end = self.loc - self.scale / self.concentration
        return constraints.interval(self.loc, end.where(self.concentration < 0, math.inf))

    @property
    def mean(self) -> Tensor:
        return self.loc + self.scale / torch.where(self.concentration < 1, 1 - self.concentration, math.nan)

    @property
    def variance(self) -> Tensor:
        return (self.mean - self.loc) ** 2 / torch.where(self.concentration < 0.5, 1 - 2 * self.concentration, math.nan)

    def _bent(self, function: Any, x: Tensor) -> Tensor:
        """`function(c * x) / c` for the concentration c, which tends to x."""
        is_bent = self.concentration.abs() > 1e-8
        c = self.concentration.where(is_bent, 1)
        return (function(c * x) / c).where(is_bent, x)

    def log_survival_function(self, value: Tensor) -> Tensor:
        return -self._bent(torch.log1p, (self._checked(value) - self.loc) / self.scale)

    def log_prob(self, value: Tensor) -> Tensor:
        power = self.concentration + 1
        return (power * self.log_survival_function(value)).where(power != 0, 0) - self.scale.log()

    def cdf(self, value: Tensor) -> Tensor:
        return -self.log_survival_function(value).expm1()

    def log_cdf(self, value: Tensor) -> Tensor:
        return self.cdf(value).log()

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc + self.scale * self._bent(torch.expm1, -(-value).log1p())

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.icdf(self.loc.new_empty(self._extended_shape(sample_shape)).uniform_())

    def entropy(self) -> Tensor:
        return self.scale.log() + self.concentration + 1
