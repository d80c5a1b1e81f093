"""einsum, the products built on matmul, and torch.linalg."""

import warnings

import pytest
from digests import check_with_gradients, digest, noise

import torch
from torch import linalg


def definite(A):
    return A @ A.mH + torch.eye(4, device=A.device)


def svd_parts(A):
    U, S, Vh = linalg.svd(A, full_matrices=False)
    return U[..., :1] @ Vh[..., :1, :] + S[..., :1, None]


def eigh_parts(A):
    values, vectors = linalg.eigh(definite(A))
    return vectors[..., :1] @ vectors[..., :1].mH + values.unsqueeze(-1)


def eig_parts(A):
    values, vectors = linalg.eig(A)
    return (vectors * values.unsqueeze(-2) ** 2) @ linalg.inv(vectors)


def qr_parts(A):
    Q, R = linalg.qr(A)
    return Q.abs().square().sum(-1, keepdim=True) * R.abs().square()[..., :1, :]


# Each is a function of two 4 by 4 matrices, and does not depend on the signs or the order that LAPACK chooses.
DIFFERENTIABLE = {
    "inv": linalg.inv,
    "solve": lambda A: linalg.solve(A, A[0, 0]),
    "solve_right": lambda A: linalg.solve(A[0], A[:, :2], left=False),
    "solve_triangular": lambda A: linalg.solve_triangular(A[0], A, upper=True),
    "det": linalg.det,
    "slogdet": lambda A: sum(linalg.slogdet(A)),
    "cholesky": lambda A: linalg.cholesky(definite(A), upper=True),
    "cholesky_solve": lambda A: torch.cholesky_solve(A, linalg.cholesky(definite(A))),
    "lu_wide": lambda A: linalg.lu_factor(A[:, :3]).LU,
    "lu_tall": lambda A: linalg.lu(A[..., :2]).L,
    "lu_solve": lambda A: linalg.lu_solve(*linalg.lu_factor(A), A.flip(0), adjoint=True),
    "qr_tall": lambda A: qr_parts(A[..., :3]),
    "qr_wide": lambda A: qr_parts(A[:, :3]),
    "householder_product": lambda A: linalg.householder_product(A[..., :3], A[:, 0, :2]),
    "svd_tall": lambda A: svd_parts(A[..., :3]),
    "svd_wide": lambda A: svd_parts(A[:, :3]),
    "nuclear_norm": lambda A: linalg.matrix_norm(A, "nuc"),
    "eigh": eigh_parts,
    "eig": eig_parts,
    "pinv": lambda A: linalg.pinv(A[:, :3]),
    "lstsq": lambda A: linalg.lstsq(A[..., :2], A[..., 2:]).solution,
    "cond": lambda A: linalg.cond(A),
    "matrix_power": lambda A: linalg.matrix_power(A, -3),
    "matrix_exp": linalg.matrix_exp,
    "multi_dot": lambda A: linalg.multi_dot([A[0, 0], A[0], A[1], A[0, :, :2]]),
    "tensordot": lambda A: torch.tensordot(A, A, ([0, 2], [0, 1])),
    "kron": lambda A: torch.kron(A[0, :2], A[1, 0]),
    "cross": lambda A: linalg.cross(A[:1, :3], A[:, 1:], dim=1),
    "addr": lambda A: A[0].addr(A[1, 0], A[1, 1], beta=2, alpha=3),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_value_and_gradient(name, dtype, expect):
    A = torch.randn(2, 4, 4, dtype=dtype, requires_grad=True)
    result = DIFFERENTIABLE[name](A)
    expect([result, *torch.autograd.grad(result, A, torch.randn(result.shape, dtype=result.dtype))], strides=False)


@pytest.mark.parametrize("name", ["inv", "det", "cholesky", "qr_wide", "svd_tall", "eigh"])
def test_second_derivative(name, expect):
    A = torch.randn(2, 4, 4, dtype=torch.float64, requires_grad=True)
    (gradient,) = torch.autograd.grad(DIFFERENTIABLE[name](A).square().sum(), A, create_graph=True)
    expect(torch.autograd.grad(gradient.square().sum(), A), strides=False)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_meta_gives_the_shape_and_dtype(name):
    A = torch.randn(2, 4, 4, dtype=torch.float64)
    real, meta = DIFFERENTIABLE[name](A), DIFFERENTIABLE[name](A.to("meta"))
    assert (meta.shape, meta.dtype, meta.device.type) == (real.shape, real.dtype, "meta")


EQUATIONS = {
    "b h i d, b h j d -> b h i j": [(2, 2, 3, 4), (2, 2, 2, 4)],
    "...ij,...jk": [(2, 1, 2, 3), (3, 3, 2)],
    "i,j->ji": [(2,), (3,)],
    "iji->j": [(2, 3, 2)],
    "ij,jk,kl,l->i": [(2, 3), (3, 4), (4, 2), (2,)],
    "ij,ij->": [(2, 1), (2, 3)],
    "bA": [(2, 3)],
    "ij,jk->ik": [(2, 0), (0, 3)],
}


@pytest.mark.parametrize("equation", EQUATIONS)
def test_einsum(equation, expect):
    expect(torch.einsum(equation, [torch.randn(shape, dtype=torch.float64) for shape in EQUATIONS[equation]]))


def test_einsum_with_sublists(expect):
    x = torch.randn(2, 3, 3, dtype=torch.float64)
    expect(torch.einsum(x, [..., 0, 1], x[0], [1, 30], [30, ..., 0]))


def test_bad_arguments(expect):
    x = torch.ones(2, 3)
    expect.raises(lambda: torch.einsum("ij,jk", x, x))
    expect.raises(lambda: torch.einsum("ij->ii", x))
    expect.raises(lambda: torch.einsum("i", x))
    expect.raises(lambda: linalg.inv(x))
    expect.raises(lambda: linalg.svd(x.long()))
    expect.raises(lambda: linalg.qr(x.half()))
    expect.raises(lambda: linalg.svd(x * torch.nan))
    expect.raises(lambda: linalg.solve(torch.eye(2).double(), x))


def test_singular_and_indefinite_matrices(expect):
    A = torch.tensor([[[2.0, 1], [1, 2]], [[1, 2], [2, 4]]], requires_grad=True)
    expect.raises(lambda: linalg.inv(A))
    expect.raises(lambda: linalg.cholesky(A))
    expect([linalg.inv_ex(A).info, linalg.cholesky_ex(A).info, linalg.lu_factor_ex(A).info, linalg.matrix_rank(A)])
    expect([linalg.slogdet(A), linalg.cond(A, 1), linalg.pinv(A)])
    expect([torch.autograd.grad(A.det().sum(), A, create_graph=recorded) for recorded in (False, True)], strides=False)


def test_singular_values_of_the_identity_have_a_gradient(expect):
    A = torch.eye(3, requires_grad=True)
    expect(torch.autograd.grad(linalg.svd(A).S.sum(), A))


def test_large_systems_are_solved_in_blocks(device, expect):
    A, B = torch.randn(150, 150) / 20, torch.randn(2, 150, 2)
    solved = linalg.solve_triangular(A.to(device), B.to(device), upper=False, unitriangular=True)
    LU, pivots = linalg.lu_factor(A.double())
    expect(solved[:, ::15], strides=False)
    expect([LU[::30, ::30], pivots], device="cpu")


@pytest.mark.parametrize("hermitian", [False, True])
def test_ldl_of_an_indefinite_matrix(hermitian, expect):
    A = torch.randn(6, 6, dtype=torch.complex128).tril(-1)
    LD, pivots = linalg.ldl_factor(A + (A.mH if hermitian else A.mT), hermitian=hermitian)
    expect([LD, pivots, linalg.ldl_solve(LD, pivots, A, hermitian=hermitian)])


def test_low_rank_decompositions_follow_the_seed(expect):
    A = torch.randn(6, 9, dtype=torch.float64)
    expect([U * S @ V.mT for U, S, V in (torch.svd_lowrank(A, 3), torch.pca_lowrank(A.mT, 2))])


def test_leaving_the_gpu_warns_once_and_is_counted(device, monkeypatch):
    from torchless.core import host

    monkeypatch.delitem(host.departures, "linalg.det", raising=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [linalg.det(2 * torch.eye(2).to(device)) for _ in range(2)]
    assert (results[1].item(), results[1].device.type) == (4, device)
    assert (len(caught), host.departures["linalg.det"]) == ((0, 0) if device == "cpu" else (1, 2))


@pytest.mark.parametrize(("count", "size", "sides"), [(400, 7, 1), (3, 70, 19)])
def test_batches_of_small_systems(count, size, sides, expect):
    swapped = torch.randn(count, size, size) / size + torch.eye(size).roll(1, 0)
    matrices, right = swapped.requires_grad_(), noise("cpu", count, size, sides)
    check_with_gradients(expect, torch.linalg.solve(matrices, right), matrices, right)
    singular = matrices.detach().index_fill(2, torch.tensor([2]), 0)
    expect(torch.linalg.solve_ex(singular, right).info[:3])
    expect.raises(lambda: torch.linalg.solve(singular, right))


def test_gels_refuses_a_matrix_with_an_empty_column(expect):
    A, b = torch.randn(4, 3) * torch.tensor([1, 0, 1]), torch.randn(4, 1)
    expect.raises(lambda: linalg.lstsq(A, b, driver="gels"))
    expect.raises(lambda: linalg.lstsq(A.mT, b[:3], driver="gels"))
    expect([linalg.lstsq(A, b, driver="gelsd").solution, linalg.lstsq(A * 0, b, driver="gels").solution], strides=False)


def digests(*results):
    """With the strides, and integers whole."""
    values = (torch.view_as_real(each.resolve_conj()) if each.is_complex() else each for each in results)
    return [(digest(each) if each.is_floating_point() else each, each.stride()) for each in values]


@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.float32, 131), (torch.float64, 300), (torch.complex128, 70)], ids=str
)
def test_blocked_factorisations_have_lapacks_pivots_and_signs(dtype, size, expect):
    A = torch.randn(2, size, size, dtype=dtype) / size**0.5
    regular = A + 3 * torch.eye(size).roll(1, 0)
    L = linalg.cholesky(regular @ regular.mH)
    found = [L, linalg.inv(regular), linalg.solve(regular, A[..., :9]), linalg.solve(regular[0], A[..., :1])]
    found += [linalg.solve_triangular(L.mH, A[:, :9], upper=True, left=False), *linalg.slogdet(regular / 3)]
    for part in A[:, : size // 2], A[..., : size // 2], A.mT[..., :20]:
        found += [*linalg.lu_factor(part), *linalg.qr(part), *torch.geqrf(part)]
    expect(digests(*found, *linalg.qr(A[0, :, :40], "complete")), rtol=1e-4, atol=1e-4)


def test_info_names_the_first_failure_beyond_a_block(expect):
    A = (torch.eye(70) + torch.randn(70, 70) / 70).repeat(3, 1, 1)
    A[1, :, 45] = A[1, :, 60] = A[2, :, 3] = 0
    A[1, 45] = A[2, 3] = 0
    expect([linalg.cholesky_ex(A).info, linalg.lu_factor_ex(A).info, linalg.inv_ex(A).info, linalg.det(A)[1:]])
    A[0, 50, 2] = torch.nan
    expect(linalg.cholesky_ex(A).info)


@pytest.mark.parametrize("rows", [[[1.0, 2], [3, 6]], [[1.0, 2, 3], [4, 5, 6], [7, 8, 9]]], ids=["2x2", "3x3"])
def test_the_textbook_singular_matrices_are_refused(rows, expect):
    expect.raises(lambda: linalg.inv(torch.tensor(rows)))


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_qr_neither_overflows_nor_underflows(scale, expect):
    Q, R = linalg.qr(torch.randn(5, 3) * scale)
    expect([Q, R / scale])


def test_qr_of_a_triangle_changes_nothing(expect):
    expect(digests(*linalg.qr(torch.randn(70, 70).triu())))


@pytest.mark.parametrize("shape", [(0, 0), (0, 3, 3), (3, 0), (0, 3)], ids=str)
def test_empty_matrices(shape, expect):
    A = torch.ones(shape)
    found = [linalg.lu_factor_ex(A), linalg.lu(A), linalg.qr(A), linalg.qr(A, "complete"), torch.geqrf(A)]
    if shape[-1] == shape[-2]:
        found += [linalg.cholesky_ex(A), linalg.inv_ex(A), linalg.solve_ex(A, A), linalg.det(A), linalg.slogdet(A)]
    expect(found, strides=False)


@pytest.mark.parametrize("shape", [(2, 5, 3), (3, 5), (64, 64)], ids=str)
def test_lu_of_a_small_matrix(shape, expect):
    expect(digests(*linalg.lu(torch.randn(shape, dtype=torch.float64))))


def test_lu_solve_broadcasts_and_checks_its_pivots(expect):
    LU, pivots = linalg.lu_factor(torch.randn(2, 1, 4, 4, dtype=torch.float64))
    B = torch.randn(3, 4, 4, dtype=torch.float64)
    expect(
        [
            linalg.lu_solve(LU, pivots, B, left=left, adjoint=adjoint)
            for left in (True, False)
            for adjoint in (True, False)
        ]
    )
    for wrong in pivots - 4, pivots + 4:
        expect.raises(lambda wrong=wrong: linalg.lu_solve(LU, wrong, B))
        expect.raises(lambda wrong=wrong: torch.lu_unpack(LU, wrong))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("shape", [(2, 150, 40), (33, 140), (40, 40)], ids=str)
def test_spectra_of_larger_matrices(shape, dtype, expect):
    A = torch.randn(shape, dtype=dtype) / 10
    (U, S, Vh), (values, V) = linalg.svd(A, False), linalg.eigh(A[..., :33, :33], "U")
    rebuilt = U * S.unsqueeze(-2) @ Vh, V * values.unsqueeze(-2) @ V.mH
    expect([each.stride() for each in (U, Vh, V)])
    expect(digests(S, values, *rebuilt, linalg.svdvals(A), linalg.eigvalsh(A[..., :33, :33])), rtol=1e-4, atol=1e-4)
    A[..., 20, 30] = torch.nan
    expect.raises(lambda: linalg.svd(A, False))


@pytest.mark.parametrize("driver", ["gels", "gelsy", "gelsd"])
@pytest.mark.parametrize(("shape", "sides"), [((1, 9, 3), (2, 9, 2)), ((90, 40), (90,))], ids=str)
def test_lstsq_of_full_rank(shape, sides, driver, expect):
    A, B = torch.randn(shape, dtype=torch.complex128), torch.randn(sides, dtype=torch.complex128)
    expect(linalg.lstsq(A, B, driver=driver), strides=False)


@pytest.mark.parametrize(("smallest", "rank"), [(0.0, 5), (0.8e-3, 5), (1.2e-3, 6), (3e-3, 6)])
def test_lstsq_on_either_side_of_the_cutoff(smallest, rank, expect):
    U, V = (linalg.qr(torch.randn(2, rows, 6, dtype=torch.float64)).Q for rows in (20, 6))
    A = U * torch.tensor([[[1.0] * 6], [[1.0] * 5 + [smallest]]], dtype=torch.float64) @ V
    found = linalg.lstsq(A, torch.randn(2, 20, dtype=torch.float64), 1e-3, driver="gelsd")
    assert found.rank.tolist() == [6, rank]
    expect(found.solution, strides=False)


def test_lstsq_has_residuals_under_vmap(expect):
    A, B = torch.randn(2, 2, 5, 3, dtype=torch.float64)
    expect(torch.vmap(lambda A, B: linalg.lstsq(A, B, driver="gelsd")[:2])(A, B), strides=False)
