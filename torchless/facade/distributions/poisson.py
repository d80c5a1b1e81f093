"""The Poisson distribution."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.distributions._family import Family, forwarded
from torch.distributions.exp_family import ExponentialFamily
from torch.distributions.utils import Shape


class Poisson(Family, ExponentialFamily):
    arg_constraints = {"rate": constraints.nonnegative}
    support = constraints.nonnegative_integer
    rate: Tensor
    mean = variance = forwarded("rate")

    def __init__(self, rate: Any, validate_args: bool | None = None) -> None:
        self._broadcast(validate_args, rate=rate)

    @property
    def mode(self) -> Tensor:
        return self.rate.floor()

    def _draw(self, sample_shape: Shape) -> Tensor:
        return torch.poisson(self.rate.expand(self._extended_shape(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        return self._checked(value).xlogy(self.rate) - self.rate - (value + 1).lgamma()

    def entropy(self) -> Tensor:
        raise NotImplementedError("A Poisson distribution's entropy has no closed form.")
