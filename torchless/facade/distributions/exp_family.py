"""Distributions whose log-density is linear in their natural parameters."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions.distribution import Distribution


class ExponentialFamily(Distribution):
    """A subclass that gives its natural parameters and log-normaliser gets its entropy from them."""

    _natural_params: Any
    _mean_carrier_measure: Any

    def _log_normalizer(self, *natural_params: Tensor) -> Tensor:
        raise NotImplementedError

    def entropy(self) -> Tensor:
        with torch.enable_grad():
            natural = [value.detach().requires_grad_() for value in self._natural_params]
            normaliser = self._log_normalizer(*natural)
            means = torch.autograd.grad(normaliser.sum(), natural, create_graph=True)
        terms = (
            (value * mean).reshape(*self.batch_shape, -1).sum(-1) for value, mean in zip(natural, means, strict=True)
        )
        return normaliser - self._mean_carrier_measure - sum(terms)
