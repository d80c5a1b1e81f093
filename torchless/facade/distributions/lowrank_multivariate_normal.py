"""The normal distribution of vectors whose covariance is a diagonal plus a matrix of low rank."""

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.distributions._covariance import half_log_det, whitened_square
from torch.distributions._family import HALF_LOG_TAU, Family, forwarded
from torch.distributions.utils import Shape, _standard_normal


class LowRankMultivariateNormal(Family):
    """By Woodbury's identity, a density factorises only a matrix of that rank."""

    arg_constraints = {
        "loc": constraints.real_vector,
        "cov_factor": constraints.independent(constraints.real, 2),
        "cov_diag": constraints.independent(constraints.positive, 1),
    }
    support = constraints.real_vector
    has_rsample = True
    mean = mode = forwarded("loc")
    _unbroadcasted_scale_tril = forwarded("scale_tril")

    def __init__(self, loc: Tensor, cov_factor: Tensor, cov_diag: Tensor, validate_args: bool | None = None) -> None:
        shapes = loc.shape, cov_factor.shape[:-1], cov_diag.shape
        if not loc.ndim or any(shape[-1:] != loc.shape[-1:] for shape in shapes):
            raise ValueError(f"loc, cov_factor's columns and cov_diag must be vectors of one length, not {shapes}")
        try:
            shape = torch.broadcast_shapes(*shapes)
        except RuntimeError as error:
            raise ValueError(f"The batches of loc, cov_factor and cov_diag do not broadcast: {shapes}") from error
        self.loc, self.cov_factor, self.cov_diag = (
            loc.expand(shape),
            cov_factor.expand(*shape, -1),
            cov_diag.expand(shape),
        )
        self._unbroadcasted_cov_factor, self._unbroadcasted_cov_diag = cov_factor, cov_diag
        self._whitened = cov_factor * cov_diag.rsqrt().unsqueeze(-1)
        super().__init__(shape[:-1], shape[-1:], validate_args)
        self._capacitance_tril = _factor_of_identity_plus(self._whitened.mT @ self._whitened)

    @property
    def variance(self) -> Tensor:
        return self.cov_factor.square().sum(-1) + self.cov_diag

    @property
    def covariance_matrix(self) -> Tensor:
        return self.cov_factor @ self.cov_factor.mT + self.cov_diag.diag_embed()

    @property
    def scale_tril(self) -> Tensor:
        return self.cov_diag.sqrt().unsqueeze(-1) * _factor_of_identity_plus(self._whitened @ self._whitened.mT)

    @property
    def precision_matrix(self) -> Tensor:
        rows = (self.cov_factor / self.cov_diag.unsqueeze(-1)).mT
        rows = torch.linalg.solve_triangular(self._capacitance_tril, rows, upper=False)
        return self.cov_diag.reciprocal().diag_embed() - rows.mT @ rows

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        shape, rank = self._extended_shape(sample_shape), self.cov_factor.shape[-1]
        shared, own = (
            _standard_normal(each, self.loc.dtype, self.loc.device) for each in ((*shape[:-1], rank, 1), shape)
        )
        return self.loc + (self._unbroadcasted_cov_factor @ shared).squeeze(-1) + self.cov_diag.sqrt() * own

    def _log_constant(self) -> Tensor:
        return (
            half_log_det(self._capacitance_tril) + self.cov_diag.log().sum(-1) / 2 + self.event_shape[0] * HALF_LOG_TAU
        )

    def log_prob(self, value: Tensor) -> Tensor:
        offsets = (self._checked(value) - self.loc) * self.cov_diag.rsqrt()
        explained = whitened_square(self._capacitance_tril, self._whitened.mT @ offsets.unsqueeze(-1))
        return (explained - offsets.square().sum(-1)) / 2 - self._log_constant()

    def entropy(self) -> Tensor:
        return self._log_constant() + self.event_shape[0] / 2


def _factor_of_identity_plus(matrix: Tensor) -> Tensor:
    return torch.linalg.cholesky(matrix + torch.eye(matrix.shape[-1]).to(matrix))
