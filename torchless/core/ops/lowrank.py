"""Approximate singular value decompositions by random projection (Halko, Martinsson and Tropp, 2011)."""

from __future__ import annotations

from torchless.core.forms.registry import OPS, op
from torchless.core.ops.factorizations import linalg_qr
from torchless.core.ops.spectra import svd
from torchless.core.tensor import Tensor


@op("torch.svd_lowrank")
def svd_lowrank(
    A: Tensor, q: int | None = 6, niter: int | None = 2, M: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    A = A if M is None else A - M
    if A.shape[-2] < A.shape[-1]:
        V, S, U = svd_lowrank(A.mH, q, niter)
        return U, S, V
    probes = OPS["torch.randn"](A.shape[-1], 6 if q is None else q, dtype=A.dtype, device=A.device)
    basis = linalg_qr(A @ probes).Q
    for _ in range(2 if niter is None else niter):
        basis = linalg_qr(A @ linalg_qr(A.mH @ basis).Q).Q
    U, S, V = svd(basis.mH @ A)
    return basis @ U, S, V


@op("torch.pca_lowrank")
def pca_lowrank(A: Tensor, q: int | None = None, center: bool = True, niter: int = 2) -> tuple[Tensor, Tensor, Tensor]:
    most = min(A.shape[-2:])
    if not 0 <= (q := min(6, most) if q is None else q) <= most or niter < 0:
        raise ValueError(f"q(={q}) must be from 0 to min(m, n)={most}, and niter(={niter}) must not be negative")
    return svd_lowrank(A, q, niter, A.mean(-2, True) if center else None)
