"""The number of successes in a given number of trials."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.distributions._family import Odds, only_one
from torch.distributions.utils import Shape, broadcast_all


class Binomial(Odds):
    arg_constraints = {"total_count": constraints.nonnegative_integer, **Odds.arg_constraints}
    has_enumerate_support = True
    total_count: Tensor

    def __init__(
        self, total_count: Any = 1, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        ((name, odds),) = only_one(probs=probs, logits=logits).items()
        total_count, odds = broadcast_all(total_count, odds)
        self._broadcast(validate_args, total_count=total_count.to(odds), **{name: odds})

    @constraints.dependent_property(is_discrete=True)
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self.total_count)

    @property
    def mean(self) -> Tensor:
        return self.total_count * self.probs

    @property
    def mode(self) -> Tensor:
        return ((self.total_count + 1) * self.probs).floor().minimum(self.total_count)

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.probs)

    def _draw(self, sample_shape: Shape) -> Tensor:
        shape = self._extended_shape(sample_shape)
        return torch.binomial(self.total_count.expand(shape), self.probs.expand(shape))

    def log_prob(self, value: Tensor) -> Tensor:
        failures = self.total_count - self._checked(value)
        ways = (self.total_count + 1).lgamma() - (value + 1).lgamma() - (failures + 1).lgamma()
        return ways + self._trials_log_prob(value, failures)

    def entropy(self) -> Tensor:
        log_probs = self.log_prob(self.enumerate_support(expand=False))
        return -(log_probs.exp() * log_probs).sum(0)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        if (trials := int(self.total_count.max())) != self.total_count.min():
            raise NotImplementedError("The support can be listed only when every total_count is the same.")
        return self._enumerated(torch.arange(trials + 1).to(self.total_count), expand)
