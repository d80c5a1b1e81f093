"""The Wishart distribution of positive definite matrices."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.distributions._covariance import Covariance, half_log_det
from torch.distributions._family import only_one
from torch.distributions.chi2 import Chi2
from torch.distributions.exp_family import ExponentialFamily
from torch.distributions.utils import Shape, _standard_normal


class Wishart(Covariance, ExponentialFamily):
    support = constraints.positive_definite

    def __init__(
        self,
        df: Any,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        given = only_one(scale_tril=scale_tril, covariance_matrix=covariance_matrix, precision_matrix=precision_matrix)
        ((name, matrix),) = given.items()
        df = df if isinstance(df, Tensor) else matrix.new_tensor(df)
        self.df = df.expand(torch.broadcast_shapes(df.shape, matrix.shape[:-2]))
        self.arg_constraints = {"df": constraints.greater_than(matrix.shape[-1] - 1), **Covariance.arg_constraints}
        self._factorise(name, matrix, self.df.shape, 2, validate_args)

    @property
    def mean(self) -> Tensor:
        return self.df[..., None, None] * self.covariance_matrix

    @property
    def mode(self) -> Tensor:
        excess = self.df - self.event_shape[0] - 1
        return excess.where(excess > 0, math.nan)[..., None, None] * self.covariance_matrix

    @property
    def variance(self) -> Tensor:
        diagonal = self.covariance_matrix.diagonal(0, -2, -1)
        return self.df[..., None, None] * (self.covariance_matrix**2 + diagonal[..., None] * diagonal[..., None, :])

    def _row_freedoms(self) -> Tensor:
        return self.df.unsqueeze(-1) - torch.arange(self.event_shape[0]).to(self._unbroadcasted_scale_tril)

    def _bartlett(self, sample_shape: Shape) -> Tensor:
        sizes = Chi2(self._row_freedoms(), validate_args=False).rsample(sample_shape).sqrt()
        noise = sizes.clamp(min=torch.finfo(sizes.dtype).eps).diag_embed()
        rows, columns = torch.tril_indices(*self.event_shape, offset=-1, device=noise.device)
        noise[..., rows, columns] = _standard_normal((*sizes.shape[:-1], len(rows)), noise.dtype, noise.device)
        root = self._unbroadcasted_scale_tril @ noise
        return root @ root.mT

    def rsample(self, sample_shape: Shape = (), max_try_correction: int | None = None) -> Tensor:
        """Samples that rounding has made singular are drawn again, up to `max_try_correction` times."""
        sample = self._bartlett(sample_shape)
        # PyTorch's first test is inverted, so it replaces every sound sample once. The same seed needs the same draws.
        redrawn = self._is_sound(sample)
        for _ in range(10 if max_try_correction is None else max_try_correction):
            if not redrawn.any():
                break
            sample = sample.clone()
            sample[redrawn] = self._bartlett((int(redrawn.sum()),))
            redrawn = ~self._is_sound(sample)
        return sample

    def _is_sound(self, sample: Tensor) -> Tensor:
        sound = self.support.check(sample)
        return sound.flatten(-len(self.batch_shape)).all(-1) if self.batch_shape else sound

    def _log_normaliser(self) -> Tensor:
        size = self.event_shape[0]
        volume = half_log_det(self._unbroadcasted_scale_tril) + size * math.log(2) / 2
        return self.df * volume + (self.df / 2).mvlgamma(size)

    def log_prob(self, value: Tensor) -> Tensor:
        trace = (self.precision_matrix * self._checked(value)).sum((-2, -1))
        log_det = torch.linalg.slogdet(value).logabsdet
        return ((self.df - self.event_shape[0] - 1) * log_det - trace) / 2 - self._log_normaliser()

    def entropy(self) -> Tensor:
        size, halves = self.event_shape[0], self._row_freedoms() / 2
        mean_log_det = halves.digamma().sum(-1) + size * math.log(2) + 2 * half_log_det(self._unbroadcasted_scale_tril)
        return self._log_normaliser() + (self.df * size - (self.df - size - 1) * mean_log_det) / 2
