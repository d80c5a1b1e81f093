"""The Bernoulli distribution."""

import math
from typing import Any

from torch import Tensor
from torch.distributions import constraints
from torch.distributions._family import Odds, forwarded, only_one
from torch.distributions.exp_family import ExponentialFamily
from torch.distributions.utils import Shape, broadcast_all
from torch.nn import functional as F


class Bernoulli(Odds, ExponentialFamily):
    support = constraints.boolean
    has_enumerate_support = True
    mean = forwarded("probs")

    def __init__(self, probs: Any = None, logits: Any = None, validate_args: bool | None = None) -> None:
        self._broadcast(validate_args, **only_one(probs=probs, logits=logits))

    @property
    def mode(self) -> Tensor:
        return (self.probs > 0.5).to(self.probs).where(self.probs != 0.5, math.nan)

    @property
    def variance(self) -> Tensor:
        return self.probs * (1 - self.probs)

    def _draw(self, sample_shape: Shape) -> Tensor:
        return self.probs.expand(self._extended_shape(sample_shape)).bernoulli()

    def log_prob(self, value: Tensor) -> Tensor:
        logits, value = broadcast_all(self.logits, self._checked(value))
        return -F.binary_cross_entropy_with_logits(logits, value, reduction="none")

    def entropy(self) -> Tensor:
        return F.binary_cross_entropy_with_logits(self.logits, self.probs, reduction="none")

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._enumerated(self._param.new_tensor([0, 1]), expand)
