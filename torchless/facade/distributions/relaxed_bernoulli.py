"""A differentiable stand-in for the Bernoulli distribution (Maddison, Mnih and Teh, 2017)."""

from typing import Any

from torch import Tensor
from torch.distributions import constraints
from torch.distributions._family import Odds, forwarded, only_one
from torch.distributions.transformed_distribution import TransformedDistribution
from torch.distributions.transforms import SigmoidTransform, Transform
from torch.distributions.utils import Shape, probs_to_logits
from torch.nn import functional as F


class LogitRelaxedBernoulli(Odds):
    support = constraints.real
    has_rsample = True

    def __init__(
        self, temperature: Tensor, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        self.temperature = temperature
        self._broadcast(validate_args, **only_one(probs=probs, logits=logits))

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        units = self.probs.new_empty(self._extended_shape(sample_shape)).uniform_()
        return (probs_to_logits(units, True) + probs_to_logits(self.probs, True)) / self.temperature

    def log_prob(self, value: Tensor) -> Tensor:
        noise = self._checked(value) * self.temperature - self.logits
        return self.temperature.log() + F.logsigmoid(noise) + F.logsigmoid(-noise)


class _Relaxed(TransformedDistribution):
    temperature = forwarded("base_dist.temperature")
    probs, logits = forwarded("base_dist.probs"), forwarded("base_dist.logits")
    _before: Any
    _transform: type[Transform]

    def __init__(
        self, temperature: Tensor, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        super().__init__(self._before(temperature, probs, logits, validate_args), self._transform(), validate_args)


class RelaxedBernoulli(_Relaxed):
    arg_constraints, support = Odds.arg_constraints, constraints.unit_interval
    _before, _transform = LogitRelaxedBernoulli, SigmoidTransform
