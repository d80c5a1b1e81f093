"""The number of failures before the first success."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.distributions._family import Odds, only_one
from torch.distributions.utils import Shape
from torch.nn import functional as F


class Geometric(Odds):
    support = constraints.nonnegative_integer

    def __init__(self, probs: Any = None, logits: Any = None, validate_args: bool | None = None) -> None:
        self._broadcast(validate_args, **only_one(probs=probs, logits=logits))
        if self._validate_args and probs is not None:
            self._require(constraints.positive, self.probs, "parameter probs")

    @property
    def mean(self) -> Tensor:
        return 1 / self.probs - 1

    @property
    def mode(self) -> Tensor:
        return torch.zeros_like(self.probs)

    @property
    def variance(self) -> Tensor:
        return self.mean / self.probs

    def _draw(self, sample_shape: Shape) -> Tensor:
        units = self.probs.new_empty(self._extended_shape(sample_shape)).uniform_(torch.finfo(self.probs.dtype).tiny, 1)
        return (units.log() / (-self.probs).log1p()).floor()

    def log_prob(self, value: Tensor) -> Tensor:
        return torch.special.xlog1py(self._checked(value), -self.probs) + self.probs.log()

    def entropy(self) -> Tensor:
        return F.binary_cross_entropy_with_logits(self.logits, self.probs, reduction="none") / self.probs
