"""Replays keep what a view knows beyond its strides."""

from replays import assert_same, settled

import torch


def test_conjugate_views_are_read_written_and_returned(device):
    def function(x, total):
        total.conj().add_(x * 1j)
        return x.mH, x.clone().conj().imag, x.mH @ x

    x, other = (torch.randn(3, 3, dtype=torch.complex64).to(device) for _ in range(2))
    compiled = settled(function, x, torch.zeros_like(x))
    for given in (other, other.conj()):
        totals = torch.ones_like(x), torch.ones_like(x)
        results = compiled(given, totals[0])
        assert_same([results, totals[0]], [function(given, totals[1]), totals[1]], rtol=1e-5, atol=1e-5)
        assert results[0].data_ptr() == other.data_ptr() and results[0].is_conj() != given.is_conj()
        assert results[1].is_neg()


def test_view_made_under_no_grad_is_told_from_one_that_passes_gradients():
    weight, scale = torch.ones(2, 2, requires_grad=True), torch.ones(2, requires_grad=True)
    with torch.no_grad():
        cut_off = settled(lambda w: w[0], weight)(weight)
        weight.mul_(2)
    compiled = settled(lambda row: row + scale, cut_off)
    compiled(cut_off).sum().backward()
    assert weight.grad is None
    compiled(weight[0]).sum().backward()
    assert weight.grad.tolist() == [[1, 1], [0, 0]]
