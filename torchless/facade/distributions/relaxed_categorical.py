"""A differentiable stand-in for a one-hot choice, also known as the Gumbel softmax."""

import math
from typing import Any

from torch import Tensor
from torch.distributions import constraints
from torch.distributions.categorical import _OverCategories
from torch.distributions.relaxed_bernoulli import _Relaxed
from torch.distributions.transforms import ExpTransform
from torch.distributions.utils import Shape, clamp_probs


class ExpRelaxedCategorical(_OverCategories):
    support = constraints.real_vector
    has_rsample = True

    def __init__(
        self, temperature: Tensor, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        super().__init__(probs, logits, validate_args)
        self.temperature = temperature

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        units = clamp_probs(self.logits.new_empty(self._extended_shape(sample_shape)).uniform_())
        return ((self.logits - (-units.log()).log()) / self.temperature).log_softmax(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        scores, count = self.logits - self._checked(value) * self.temperature, self.event_shape[0]
        return scores.log_softmax(-1).sum(-1) + (count - 1) * self.temperature.log() + math.lgamma(count)


class RelaxedOneHotCategorical(_Relaxed):
    arg_constraints, support = _OverCategories.arg_constraints, constraints.simplex
    _before, _transform = ExpRelaxedCategorical, ExpTransform
