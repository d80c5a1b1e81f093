import pytest
from replays import assert_same, settled

import torch
from torch import linalg


def factorised(A):
    (Q, R), L = linalg.qr(A), linalg.cholesky(A @ A.mT + torch.eye(len(A)))
    solutions = linalg.solve(L, Q), linalg.lu_solve(*linalg.lu_factor(A), R), torch.cholesky_solve(A[:, :1], L)
    return *solutions, linalg.inv(A), *linalg.lu(A), linalg.slogdet(A).sign


@pytest.mark.parametrize("size", [4, 70])
def test_factorisations_replay(size):
    compiled = settled(factorised, torch.randn(size, size))
    assert_same(compiled(A := torch.randn(size, size)), factorised(A))


@pytest.mark.parametrize("function", [linalg.inv, linalg.cholesky], ids=["inv", "cholesky"])
def test_a_replay_refuses_a_singular_matrix(function):
    compiled = settled(lambda A: function(A * 2) + 1, torch.eye(3))
    with pytest.raises(linalg.LinAlgError):
        compiled(torch.zeros(3, 3))
