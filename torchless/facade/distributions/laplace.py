"""The Laplace distribution."""

import torch
from torch import Tensor
from torch.distributions._family import LocationScale
from torch.distributions.utils import Shape


class Laplace(LocationScale):
    @property
    def variance(self) -> Tensor:
        return 2 * self.scale**2

    def _at_signed_share(self, share: Tensor) -> Tensor:
        return self.loc - self.scale * share.sign() * (-share.abs()).log1p()

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self._at_signed_share(self._blank(sample_shape).uniform_(torch.finfo(self.loc.dtype).eps - 1, 1))

    def log_prob(self, value: Tensor) -> Tensor:
        return -self._standardised(value).abs() - (self.scale * 2).log()

    def cdf(self, value: Tensor) -> Tensor:
        distance = self._standardised(value)
        return 0.5 - 0.5 * distance.sign() * (-distance.abs()).expm1()

    def icdf(self, value: Tensor) -> Tensor:
        return self._at_signed_share(value * 2 - 1)

    def entropy(self) -> Tensor:
        return (self.scale * 2).log() + 1
