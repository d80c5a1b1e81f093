"""A categorical choice as a one-hot vector."""

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.distributions._family import forwarded
from torch.distributions.categorical import _OverCategories
from torch.distributions.utils import Shape
from torch.nn import functional as F


class OneHotCategorical(_OverCategories):
    support = constraints.one_hot
    has_enumerate_support = True
    mean = forwarded("probs")

    @property
    def mode(self) -> Tensor:
        return F.one_hot(self._categorical.mode, self.event_shape[0]).to(self.probs)

    @property
    def variance(self) -> Tensor:
        return self.probs * (1 - self.probs)

    def _draw(self, sample_shape: Shape) -> Tensor:
        return F.one_hot(self._categorical.sample(sample_shape), self.event_shape[0]).to(self.probs)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._categorical.log_prob(self._checked(value).argmax(-1))

    def entropy(self) -> Tensor:
        return self._categorical.entropy()

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._enumerated(torch.eye(self.event_shape[0]).to(self.probs), expand)


class OneHotCategoricalStraightThrough(OneHotCategorical):
    has_rsample = True

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.sample(sample_shape) + (self.probs - self.probs.detach())
