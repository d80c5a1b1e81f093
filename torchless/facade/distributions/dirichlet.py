"""The Dirichlet distribution."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.distributions._family import Family
from torch.distributions.exp_family import ExponentialFamily
from torch.distributions.utils import Shape
from torch.nn import functional as F


def _beta_fraction(a: Tensor, b: Tensor, x: Tensor, depth: int) -> Tensor:
    """The incomplete beta function's continued fraction, for an `x` left of the mean."""
    rest = torch.ones_like(x)
    for m in range(depth, -1, -1):
        rest = 1 - (a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1) * rest)
        if m:
            rest = 1 + m * (b - m) * x / ((a + 2 * m - 1) * (a + 2 * m) * rest)
    return 1 / rest


def _beta_slope(x: Tensor, own: Tensor, others: Tensor) -> Tensor:
    """How a beta sample of a fixed quantile moves with its first concentration, over `1 - x`."""
    mirrored = x > (own + 1) / (own + others + 2)
    near, depth = x.where(~mirrored, 1 - x), 20 + int(2 * math.sqrt(min((own + others).max().item(), 1e6)))
    steps = own * own.new_tensor([-1e-5, 0, 1e-5]).view(3, *[1] * x.ndim)
    a, b = (own + steps).where(~mirrored, others), (own + steps).where(mirrored, others)
    before, fraction, after = _beta_fraction(a, b, near, depth) / a
    change = fraction * (x.log() - own.digamma() + (own + others).digamma()) + (after - before) / (2 * steps[2])
    return x * change.where(mirrored, -change)


class _DirichletSample(torch.autograd.Function):
    """The pathwise gradient of Jankowiak and Obermeyer (2018), from each component's beta marginal."""

    @staticmethod
    def forward(ctx: Any, concentration: Tensor) -> Tensor:
        sample = torch._sample_dirichlet(concentration)
        ctx.save_for_backward(sample, concentration)
        return sample

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        sample, concentration = (saved.double() for saved in ctx.saved_tensors)
        slope = _beta_slope(sample, concentration, concentration.sum(-1, keepdim=True) - concentration)
        return (slope * (gradient - (sample * gradient).sum(-1, keepdim=True))).to(gradient.dtype)


class Dirichlet(Family, ExponentialFamily):
    arg_constraints = {"concentration": constraints.independent(constraints.positive, 1)}
    support = constraints.simplex
    has_rsample = True

    def __init__(self, concentration: Tensor, validate_args: bool | None = None) -> None:
        if concentration.ndim < 1:
            raise ValueError("`concentration` parameter must be at least one-dimensional.")
        self.concentration = concentration
        super().__init__(concentration.shape[:-1], concentration.shape[-1:], validate_args)

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.concentration.sum(-1, keepdim=True)

    @property
    def mode(self) -> Tensor:
        excess = (self.concentration - 1).clamp(min=0)
        mode = excess / excess.sum(-1, keepdim=True)
        corner = F.one_hot(mode.argmax(-1), self.event_shape[0]).to(mode)
        return corner.where((self.concentration < 1).all(-1, keepdim=True), mode)

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.mean) / (self.concentration.sum(-1, keepdim=True) + 1)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return _DirichletSample.apply(self.concentration.expand(self._extended_shape(sample_shape)))

    def _log_normaliser(self) -> Tensor:
        return self.concentration.lgamma().sum(-1) - self.concentration.sum(-1).lgamma()

    def _mean_log(self) -> Tensor:
        return self.concentration.digamma() - self.concentration.sum(-1, keepdim=True).digamma()

    def log_prob(self, value: Tensor) -> Tensor:
        return (self.concentration - 1).xlogy(self._checked(value)).sum(-1) - self._log_normaliser()

    def entropy(self) -> Tensor:
        return self._log_normaliser() - ((self.concentration - 1) * self._mean_log()).sum(-1)
