"""The Cauchy distribution."""

import math

import torch
from torch import Tensor
from torch.distributions._family import LocationScale
from torch.distributions.utils import Shape


class Cauchy(LocationScale):
    @property
    def mean(self) -> Tensor:
        return torch.full_like(self.loc, math.nan)

    @property
    def variance(self) -> Tensor:
        return torch.full_like(self.loc, math.inf)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.loc + self._blank(sample_shape).cauchy_() * self.scale

    def log_prob(self, value: Tensor) -> Tensor:
        return -(self._standardised(value) ** 2).log1p() - (self.scale * math.pi).log()

    def cdf(self, value: Tensor) -> Tensor:
        return self._standardised(value).atan() / math.pi + 0.5

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc + self.scale * ((value - 0.5) * math.pi).tan()

    def entropy(self) -> Tensor:
        return (self.scale * (4 * math.pi)).log()
