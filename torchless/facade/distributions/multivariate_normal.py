"""The normal distribution of vectors."""

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.distributions._covariance import Covariance, half_log_det, whitened_square
from torch.distributions._family import HALF_LOG_TAU, forwarded, only_one
from torch.distributions.utils import Shape, _standard_normal


class MultivariateNormal(Covariance):
    arg_constraints = {"loc": constraints.real_vector, **Covariance.arg_constraints}
    support = constraints.real_vector
    mean = mode = forwarded("loc")

    def __init__(
        self,
        loc: Tensor,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        if loc.ndim < 1:
            raise ValueError("loc must be at least one-dimensional.")
        given = only_one(covariance_matrix=covariance_matrix, precision_matrix=precision_matrix, scale_tril=scale_tril)
        ((name, matrix),) = given.items()
        batch_shape = torch.broadcast_shapes(loc.shape[:-1], matrix.shape[:-2])
        self.loc = loc.expand(*batch_shape, -1)
        self._factorise(name, matrix, batch_shape, 1, validate_args)

    @property
    def variance(self) -> Tensor:
        return self._unbroadcasted_scale_tril.square().sum(-1).expand(self._extended_shape())

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        noise = _standard_normal(self._extended_shape(sample_shape), self.loc.dtype, self.loc.device)
        return self.loc + (noise.unsqueeze(-2) @ self._unbroadcasted_scale_tril.mT).squeeze(-2)

    def log_prob(self, value: Tensor) -> Tensor:
        factor, offsets = self._unbroadcasted_scale_tril, self._checked(value) - self.loc
        if factor.ndim == 2:  # one solve for all, with no copy of the factor for each
            whitened = torch.linalg.solve_triangular(factor, offsets.reshape(-1, len(factor)).mT, upper=False)
            distance = whitened.square().sum(0).view(offsets.shape[:-1])
        else:
            distance = whitened_square(factor, offsets.unsqueeze(-1))
        return -distance / 2 - half_log_det(factor) - self.event_shape[0] * HALF_LOG_TAU

    def entropy(self) -> Tensor:
        per_dimension = 0.5 + HALF_LOG_TAU
        return (half_log_det(self._unbroadcasted_scale_tril) + self.event_shape[0] * per_dimension).expand(
            self.batch_shape
        )
