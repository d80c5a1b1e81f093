"""A mixture whose components lie along the last batch dimension of one distribution."""

from typing import Any

from torch import Tensor
from torch.distributions._family import Family
from torch.distributions.categorical import Categorical
from torch.distributions.distribution import Distribution
from torch.distributions.utils import Shape


class MixtureSameFamily(Family):
    arg_constraints: Any = {}

    def __init__(
        self, mixture_distribution: Categorical, component_distribution: Distribution, validate_args: bool | None = None
    ) -> None:
        if not isinstance(mixture_distribution, Categorical) or not isinstance(component_distribution, Distribution):
            raise ValueError("A mixture needs a Categorical for its weights and a Distribution for its components")
        *batch_shape, components = component_distribution.batch_shape
        weights = mixture_distribution.param_shape
        pairs = zip(weights[-2::-1], batch_shape[::-1], strict=False)
        if weights[-1] != components or any(1 not in pair and pair[0] != pair[1] for pair in pairs):
            raise ValueError(f"Weights of {weights} do not fit components of {component_distribution.batch_shape}")
        self.mixture_distribution, self.component_distribution = mixture_distribution, component_distribution
        self._dim = -1 - len(component_distribution.event_shape)
        super().__init__(batch_shape, component_distribution.event_shape, validate_args)

    def _averaged(self, values: Tensor) -> Tensor:
        return (self.mixture_distribution.probs[(..., *[None] * len(self.event_shape))] * values).sum(self._dim)

    @property
    def mean(self) -> Tensor:
        return self._averaged(self.component_distribution.mean)

    @property
    def variance(self) -> Tensor:
        components = self.component_distribution
        return self._averaged(components.variance + (components.mean - self.mean.unsqueeze(self._dim)) ** 2)

    def _draw(self, sample_shape: Shape) -> Tensor:
        chosen = self.mixture_distribution.sample(sample_shape)[(..., *[None] * -self._dim)]
        candidates = self.component_distribution.sample(sample_shape)
        positions = chosen.expand(*chosen.shape[: self._dim], 1, *self.event_shape)
        return candidates.gather(self._dim, positions).squeeze(self._dim)

    def log_prob(self, value: Tensor) -> Tensor:
        each = self.component_distribution.log_prob(self._checked(value).unsqueeze(self._dim))
        return (each + self.mixture_distribution.logits.log_softmax(-1)).logsumexp(-1)

    def cdf(self, value: Tensor) -> Tensor:
        return (self.component_distribution.cdf(value.unsqueeze(self._dim)) * self.mixture_distribution.probs).sum(-1)
