"""Student's t-distribution."""

import math
from typing import Any

from torch import Tensor
from torch.distributions import constraints
from torch.distributions._family import LocationScale
from torch.distributions.chi2 import Chi2
from torch.distributions.utils import Shape


class StudentT(LocationScale):
    arg_constraints = {"df": constraints.positive, **LocationScale.arg_constraints}
    df: Tensor

    def __init__(self, df: Any, loc: Any = 0.0, scale: Any = 1.0, validate_args: bool | None = None) -> None:
        self._broadcast(validate_args, df=df, loc=loc, scale=scale)

    @property
    def mean(self) -> Tensor:
        return self.loc.where(self.df > 1, math.nan)

    @property
    def variance(self) -> Tensor:
        finite = self.scale**2 * self.df / (self.df - 2).where(self.df > 2, 1)
        return finite.where(self.df > 2, math.inf).where(self.df > 1, math.nan)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        noise = self._blank(sample_shape).normal_()
        spread = Chi2(self.df, validate_args=False).rsample(sample_shape) / self.df
        return self.loc + self.scale * (noise * spread.rsqrt())

    def _log_normaliser(self) -> Tensor:
        return self.scale.log() + (self.df * math.pi).log() / 2 + (self.df / 2).lgamma() - ((self.df + 1) / 2).lgamma()

    def log_prob(self, value: Tensor) -> Tensor:
        return (self.df + 1) / -2 * (self._standardised(value) ** 2 / self.df).log1p() - self._log_normaliser()

    def entropy(self) -> Tensor:
        half = (self.df + 1) / 2
        return self._log_normaliser() + half * (half.digamma() - (self.df / 2).digamma())
