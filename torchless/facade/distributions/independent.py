"""Makes batch dimensions part of the event."""

from typing import Any

from torch import Tensor
from torch.distributions import constraints
from torch.distributions._family import Family, forwarded
from torch.distributions.distribution import Distribution
from torch.distributions.utils import Shape, _sum_rightmost


class Independent(Family):
    arg_constraints: Any = {}
    has_rsample = forwarded("base_dist.has_rsample")
    mean, mode, variance = forwarded("base_dist.mean"), forwarded("base_dist.mode"), forwarded("base_dist.variance")

    def __init__(
        self, base_distribution: Distribution, reinterpreted_batch_ndims: int, validate_args: bool | None = None
    ) -> None:
        if (kept := len(base_distribution.batch_shape) - reinterpreted_batch_ndims) < 0:
            raise ValueError(f"Cannot take {reinterpreted_batch_ndims} dimensions from {base_distribution.batch_shape}")
        self.base_dist, self.reinterpreted_batch_ndims = base_distribution, reinterpreted_batch_ndims
        self.has_enumerate_support = base_distribution.has_enumerate_support and not reinterpreted_batch_ndims
        shape = base_distribution._extended_shape()
        super().__init__(shape[:kept], shape[kept:], validate_args)

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        each, dims = self.base_dist.support, self.reinterpreted_batch_ndims
        return constraints.independent(each, dims) if dims else each

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return self.base_dist.sample(sample_shape)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.base_dist.rsample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return _sum_rightmost(self.base_dist.log_prob(value), self.reinterpreted_batch_ndims)

    def entropy(self) -> Tensor:
        return _sum_rightmost(self.base_dist.entropy(), self.reinterpreted_batch_ndims)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        if self.reinterpreted_batch_ndims:
            raise NotImplementedError("Enumeration over cartesian product is not implemented")
        return self.base_dist.enumerate_support(expand)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.base_dist}, {self.reinterpreted_batch_ndims})"
