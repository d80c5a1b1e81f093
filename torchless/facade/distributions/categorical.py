"""A choice of one position along the last dimension."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.distributions._family import Family, Odds, forwarded, only_one
from torch.distributions.utils import Shape


class Categorical(Odds):
    arg_constraints = {"probs": constraints.simplex, "logits": constraints.real_vector}
    has_enumerate_support = True
    _is_binary = False

    def __init__(self, probs: Any = None, logits: Any = None, validate_args: bool | None = None) -> None:
        ((name, weights),) = only_one(probs=probs, logits=logits).items()
        if weights.ndim < 1:
            raise ValueError(f"`{name}` parameter must be at least one-dimensional.")
        if probs is None:
            vars(self)[name] = logits - logits.logsumexp(-1, keepdim=True)
        else:
            vars(self)[name] = probs / probs.sum(-1, keepdim=True)
        self._num_events = weights.shape[-1]
        super().__init__(weights.shape[:-1], validate_args=validate_args)

    @constraints.dependent_property(is_discrete=True)
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self._num_events - 1)

    @property
    def mean(self) -> Tensor:
        return self._param.new_full(self.batch_shape, math.nan)

    variance = mean

    @property
    def mode(self) -> Tensor:
        return self.probs.argmax(-1)

    def _draw(self, sample_shape: Shape) -> Tensor:
        if not sample_shape and len(self._batch_shape) < 2:
            return self.probs.multinomial(1).squeeze(-1)
        chosen = self.probs.reshape(-1, self._num_events).multinomial(math.prod(sample_shape), replacement=True)
        return chosen.t().reshape(self._extended_shape(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        positions, logits = self._checked(value).long().unsqueeze(-1), self.logits
        if value.shape != self._batch_shape:
            positions, logits = torch.broadcast_tensors(positions, logits)
            positions = positions[..., :1]
        return logits.gather(-1, positions).squeeze(-1)

    def entropy(self) -> Tensor:
        return -(self.probs * self.logits.clamp(min=torch.finfo(self.logits.dtype).min)).sum(-1)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._enumerated(torch.arange(self._num_events, device=self._param.device), expand)


class _OverCategories(Family):
    """A distribution of vectors with one value for each category."""

    arg_constraints = Categorical.arg_constraints
    probs, logits = forwarded("_categorical.probs"), forwarded("_categorical.logits")
    param_shape = forwarded("_categorical.param_shape")

    def __init__(self, probs: Any = None, logits: Any = None, validate_args: bool | None = None) -> None:
        self._categorical = Categorical(probs, logits, validate_args)
        super().__init__(self.param_shape[:-1], self.param_shape[-1:], validate_args=False)
        self._validate_args = self._categorical._validate_args
