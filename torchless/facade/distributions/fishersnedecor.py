"""The F-distribution."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.distributions._family import Family
from torch.distributions.gamma import Gamma
from torch.distributions.utils import Shape


class FisherSnedecor(Family):
    arg_constraints = {"df1": constraints.positive, "df2": constraints.positive}
    support = constraints.positive
    has_rsample = True
    df1: Tensor
    df2: Tensor

    def __init__(self, df1: Any, df2: Any, validate_args: bool | None = None) -> None:
        self._broadcast(validate_args, df1=df1, df2=df2)

    @property
    def mean(self) -> Tensor:
        return self.df2 / (self.df2 - 2).where(self.df2 > 2, math.nan)

    @property
    def mode(self) -> Tensor:
        return torch.where(self.df1 > 2, 1 - 2 / self.df1, math.nan) / (1 + 2 / self.df2)

    @property
    def variance(self) -> Tensor:
        return 2 * self.mean**2 * (self.df1 + self.df2 - 2) / (self.df1 * (self.df2 - 4).where(self.df2 > 4, math.nan))

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        above, below = (Gamma(df / 2, df, False).rsample(sample_shape) for df in (self.df1, self.df2))
        return (above / below).clamp(min=torch.finfo(above.dtype).tiny)

    def log_prob(self, value: Tensor) -> Tensor:
        a, b, ratio = self.df1 / 2, self.df2 / 2, self._checked(value) * self.df1 / self.df2
        return a * ratio.log() - (a + b) * ratio.log1p() - value.log() + (a + b).lgamma() - a.lgamma() - b.lgamma()
