"""The number of successes before a given number of failures."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.distributions._family import Odds, only_one
from torch.distributions.gamma import Gamma
from torch.distributions.utils import Shape


class NegativeBinomial(Odds):
    arg_constraints = {
        "total_count": constraints.nonnegative,
        "probs": constraints.half_open_interval(0.0, 1.0),
        "logits": constraints.real,
    }
    support = constraints.nonnegative_integer
    total_count: Tensor

    def __init__(
        self, total_count: Any, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        self._broadcast(validate_args, total_count=total_count, **only_one(probs=probs, logits=logits))
        self.total_count = self.total_count.to(self._param)

    @property
    def mean(self) -> Tensor:
        return self.total_count * self.logits.exp()

    @property
    def mode(self) -> Tensor:
        return ((self.total_count - 1) * self.logits.exp()).floor().clamp(min=0)

    @property
    def variance(self) -> Tensor:
        return self.mean / (-self.logits).sigmoid()

    def _draw(self, sample_shape: Shape) -> Tensor:
        return torch.poisson(Gamma(self.total_count, (-self.logits).exp(), validate_args=False).sample(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        trials = self.total_count + self._checked(value)
        ways = trials.lgamma() - (value + 1).lgamma() - self.total_count.lgamma()
        return ways.where(trials != 0, 0) + self._trials_log_prob(value, self.total_count)
