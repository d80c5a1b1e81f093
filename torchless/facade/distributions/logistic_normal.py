"""A normal distribution, carried onto the simplex."""

from typing import Any

from torch.distributions import constraints
from torch.distributions._family import forwarded
from torch.distributions.normal import Normal
from torch.distributions.transformed_distribution import TransformedDistribution
from torch.distributions.transforms import StickBreakingTransform


class LogisticNormal(TransformedDistribution):
    arg_constraints, support = Normal.arg_constraints, constraints.simplex
    loc, scale = forwarded("base_dist.base_dist.loc"), forwarded("base_dist.base_dist.scale")

    def __init__(self, loc: Any, scale: Any, validate_args: bool | None = None) -> None:
        normal = Normal(loc, scale, validate_args)
        super().__init__(normal.expand(normal.batch_shape or (1,)), StickBreakingTransform(), validate_args)
