"""What distributions with a covariance matrix share."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.distributions._family import Family
from torch.distributions.distribution import Distribution
from torch.distributions.utils import Shape, lazy_property


def half_log_det(factor: Tensor) -> Tensor:
    """Of the matrix whose Cholesky factor is given."""
    return factor.diagonal(0, -2, -1).log().sum(-1)


def whitened_square(factor: Tensor, columns: Tensor) -> Tensor:
    """The sum of the squares of `factor**-1 @ columns`."""
    return torch.linalg.solve_triangular(factor, columns, upper=False).square().sum((-2, -1))


class Covariance(Family):
    """Given by a covariance matrix, its inverse or its Cholesky factor."""

    arg_constraints: Any = {
        "covariance_matrix": constraints.positive_definite,
        "precision_matrix": constraints.positive_definite,
        "scale_tril": constraints.lower_cholesky,
    }
    has_rsample = True

    def _factorise(
        self, name: str, matrix: Tensor, batch_shape: Shape, event_dims: int, validate_args: bool | None
    ) -> None:
        if matrix.ndim < 2:
            raise ValueError(f"{name} must be a matrix or a batch of matrices")
        vars(self)[name] = matrix.expand(*batch_shape, -1, -1)
        Distribution.__init__(self, batch_shape, matrix.shape[-event_dims:], validate_args)
        if name == "precision_matrix":
            # Factorising from the far corner gives the inverse's factor without forming the inverse.
            inverse = torch.linalg.cholesky(matrix.flip(-2, -1)).flip(-2, -1).mT
            matrix = torch.linalg.solve_triangular(inverse, torch.eye(matrix.shape[-1]).to(matrix), upper=False)
        self._unbroadcasted_scale_tril = torch.linalg.cholesky(matrix) if name == "covariance_matrix" else matrix

    @lazy_property
    def scale_tril(self) -> Tensor:
        return self._unbroadcasted_scale_tril.expand(*self.batch_shape, -1, -1)

    @lazy_property
    def covariance_matrix(self) -> Tensor:
        return (self._unbroadcasted_scale_tril @ self._unbroadcasted_scale_tril.mT).expand(*self.batch_shape, -1, -1)

    @lazy_property
    def precision_matrix(self) -> Tensor:
        return torch.cholesky_inverse(self._unbroadcasted_scale_tril).expand(*self.batch_shape, -1, -1)
