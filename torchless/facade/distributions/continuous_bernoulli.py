"""The exponential density on the unit interval."""

import math
from typing import Any

from torch import Tensor
from torch.distributions import constraints
from torch.distributions._family import Odds, only_one
from torch.distributions.exp_family import ExponentialFamily
from torch.distributions.utils import Shape, broadcast_all, clamp_probs, lazy_property, logits_to_probs


class ContinuousBernoulli(Odds, ExponentialFamily):
    """The closed forms are 0/0 at a probability of one half, so within `lims` their series take over."""

    support = constraints.unit_interval
    has_rsample = True

    def __init__(
        self,
        probs: Any = None,
        logits: Any = None,
        lims: tuple[float, float] = (0.499, 0.501),
        validate_args: bool | None = None,
    ) -> None:
        self._lims, given = lims, only_one(probs=probs, logits=logits)
        if probs is not None and not validate_args:
            given["probs"] = clamp_probs(*broadcast_all(probs))
        self._broadcast(validate_args, **given)
        if probs is not None:
            self.probs = clamp_probs(self.probs)

    @lazy_property
    def probs(self) -> Tensor:
        return clamp_probs(logits_to_probs(self.logits, is_binary=True))

    def _either(self, closed_form: Any, series: Tensor) -> Tensor:
        """`closed_form` takes the probability and its logit."""
        is_far = (self.probs <= self._lims[0]) | (self.probs > self._lims[1])
        p = self.probs.where(is_far, self._lims[0])
        return closed_form(p, p.log() - (-p).log1p()).where(is_far, series)

    def _log_constant(self) -> Tensor:
        square = (self.probs - 0.5) ** 2
        return self._either(lambda p, t: (t / (2 * p - 1)).log(), math.log(2) + square * 4 / 3 + square**2 * 104 / 45)

    @property
    def mean(self) -> Tensor:
        offset = self.probs - 0.5
        return self._either(lambda p, t: p / (2 * p - 1) - 1 / t, 0.5 + offset / 3 + offset**3 * 16 / 45)

    @property
    def variance(self) -> Tensor:
        square = (self.probs - 0.5) ** 2
        series = 1 / 12 - square / 15 + square**2 * 128 / 945
        return self._either(lambda p, t: 1 / t**2 - p * (1 - p) / (2 * p - 1) ** 2, series)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.icdf(self.probs.new_empty(self._extended_shape(sample_shape)).uniform_())

    def log_prob(self, value: Tensor) -> Tensor:
        return self._trials_log_prob(self._checked(value), 1 - value) + self._log_constant()

    def cdf(self, value: Tensor) -> Tensor:
        value = self._checked(value).clamp(0, 1)
        return self._either(lambda p, t: (t * value).expm1() / t.expm1(), value)

    def icdf(self, value: Tensor) -> Tensor:
        return self._either(lambda p, t: (value * t.expm1()).log1p() / t, value)

    def entropy(self) -> Tensor:
        return -self._trials_log_prob(self.mean, 1 - self.mean) - self._log_constant()
