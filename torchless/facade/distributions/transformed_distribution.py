"""A distribution whose samples pass through transforms."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.distributions import constraints
from torch.distributions._family import Family, forwarded
from torch.distributions.distribution import Distribution
from torch.distributions.independent import Independent
from torch.distributions.transforms import ComposeTransform, Transform, _with_event_dim
from torch.distributions.utils import Shape, _sum_rightmost


class TransformedDistribution(Family):
    arg_constraints: Any = {}
    has_rsample = forwarded("base_dist.has_rsample")

    def __init__(
        self,
        base_distribution: Distribution,
        transforms: Transform | Sequence[Transform],
        validate_args: bool | None = None,
    ) -> None:
        self.transforms = [transforms] if isinstance(transforms, Transform) else transforms
        if not isinstance(self.transforms, list) or not all(isinstance(part, Transform) for part in self.transforms):
            raise ValueError(f"transforms must be a Transform or a list of them, but was {transforms}")
        whole, base = ComposeTransform(self.transforms), base_distribution
        if len(base._extended_shape()) < whole.domain.event_dim:
            raise ValueError(f"The transforms need {whole.domain.event_dim} dimensions, not {base._extended_shape()}")
        shape = whole.forward_shape(base._extended_shape())
        if (needed := tuple(whole.inverse_shape(shape))) != base._extended_shape():
            base = base.expand(needed[: len(needed) - len(base.event_shape)])
        missing = whole.domain.event_dim - len(base.event_shape)
        self.base_dist = Independent(base, missing) if missing > 0 else base
        batch_dims = len(shape) - whole.codomain.event_dim + min(missing, 0)
        super().__init__(shape[:batch_dims], shape[batch_dims:], validate_args)

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        if not self.transforms:
            return self.base_dist.support
        return _with_event_dim(self.transforms[-1].codomain, len(self.event_shape))

    def _draw(self, sample_shape: Shape) -> Tensor:
        return ComposeTransform(self.transforms)(self.base_dist.sample(sample_shape))

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return ComposeTransform(self.transforms)(self.base_dist.rsample(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        value, stretch, event_dim = self._checked(value), 0, len(self.event_shape)
        for part in reversed(self.transforms):
            before, summed = part.inv(value), event_dim - part.codomain.event_dim
            stretch = stretch + _sum_rightmost(part.log_abs_det_jacobian(before, value), summed)
            value, event_dim = before, summed + part.domain.event_dim
        return _sum_rightmost(self.base_dist.log_prob(value), event_dim - len(self.base_dist.event_shape)) - stretch

    def _oriented(self, share: Tensor) -> Tensor:
        sign = ComposeTransform(self.transforms).sign
        return share if isinstance(sign, int) and sign == 1 else sign * (share - 0.5) + 0.5

    def cdf(self, value: Tensor) -> Tensor:
        return self._oriented(self.base_dist.cdf(ComposeTransform(self.transforms).inv(value)))

    def icdf(self, value: Tensor) -> Tensor:
        return ComposeTransform(self.transforms)(self.base_dist.icdf(self._oriented(value)))
