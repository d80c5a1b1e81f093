"""The normal distribution."""

import math

import torch
from torch import Tensor
from torch.distributions._family import HALF_LOG_TAU, LocationScale, forwarded
from torch.distributions.exp_family import ExponentialFamily
from torch.distributions.utils import Shape


class Normal(LocationScale, ExponentialFamily):
    stddev = forwarded("scale")

    @property
    def variance(self) -> Tensor:
        return self.scale**2

    def _draw(self, sample_shape: Shape) -> Tensor:
        shape = self._extended_shape(sample_shape)
        return torch.normal(self.loc.expand(shape), self.scale.expand(shape))

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.loc + self._blank(sample_shape).normal_() * self.scale

    def log_prob(self, value: Tensor) -> Tensor:
        z = self._standardised(value)
        return torch.addcmul(-HALF_LOG_TAU - self.scale.log(), z, z, value=-0.5)

    def cdf(self, value: Tensor) -> Tensor:
        return torch.special.ndtr(self._standardised(value))

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc + self.scale * (value * 2 - 1).erfinv() * math.sqrt(2)

    def entropy(self) -> Tensor:
        return self.scale.log() + (0.5 + HALF_LOG_TAU)
