"""Masks, in-place ops and new tensors that are small enough for one launch."""

import math

import pytest

import torch
from torch.nn.utils.rnn import pad_sequence


@pytest.mark.parametrize("rows", [5, 1100])
@pytest.mark.parametrize("share", [0.0, 0.4, 1.0])
def test_rows_by_a_mask(rows, share, device, expect):
    table, mask = torch.arange(rows * 4).view(rows, 4).to(device), (torch.rand(rows) < share).to(device)
    taken = table[mask, 1:]
    table[mask, :3] = taken * 2
    table[table > 8] = -table[table > 8]
    expect([taken[-3:], taken.sum(0), table[-3:], table.sum(0), table._version], strides=share > 0)
    expect.raises(lambda: table.__setitem__(mask, table.new_zeros(len(taken) + 2, 4)))


def test_in_place_on_a_view(device, expect):
    base, other = torch.arange(12.0).view(3, 4).to(device), torch.arange(3).to(device)
    earlier = base + 0
    base[:, 1].mul_(other).sub_(0.5)
    base[1:, ::2] += 2
    base[other[2], other[0]] -= 7
    base.t()[3].fill_(1)
    expect([base, earlier, base._version])
    expect.raises(lambda: other.div_(2))
    expect.raises(lambda: base[0].add_(base))
    expect.raises(lambda: base.sub_(other[:, None] > 0))
    expect.raises(lambda: other.expand(2, 3).add_(1))


def test_in_place_without_an_optional_operand(device, expect):
    expect(torch.tensor([0.25, 0.5]).to(device).logit_(None))


def test_tensors_from_flat_lists(expect):
    lists = [1, 2], [0.1, 1e300, -math.inf], [1, 2.5], [True, False], [2**63 - 1], 3, 0.1
    expect([torch.tensor(each) for each in lists])
    expect([torch.tensor([0.1], dtype=torch.float64), torch.tensor([7], dtype=torch.float32)])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("batch_first", [True, False])
def test_padding_of_unlike_sequences(side, batch_first, device, expect):
    parts = [torch.randn(3, 2), torch.randn(2, 4).t(), torch.zeros(0, 2), torch.ones(1, 2, dtype=torch.int64)]
    expect(pad_sequence([part.to(device) for part in parts], batch_first, -1, side))


def test_few_classes_with_values_that_are_not_finite(device, expect):
    x = torch.randn(40, 3) * 30
    x[0], x[1, 0], x[2, 1], x[3, 2] = -math.inf, -math.inf, math.inf, math.nan
    x = x.to(device)
    expect([x.softmax(1), x.log_softmax(1), x.logsumexp(1)])


@pytest.mark.parametrize("shape", [(5,), (5, 3), (700, 2)])
@pytest.mark.parametrize("least", [0.0, 9.0])
def test_gradients_through_a_mask(shape, least, expect):
    x, mask = torch.randn(shape, requires_grad=True), torch.randn(shape[0]) > least
    (first,) = torch.autograd.grad(x[mask].pow(3).sum(), x, create_graph=True)
    for _ in range(4):
        (x[mask].sum() + x[mask].square().sum()).backward()
    chosen = x[mask]
    expect([first, torch.autograd.grad(first.sum(), x), x.grad, chosen.grad_fn.name()])
    mask.logical_not_()
    expect.raises(chosen.sum().backward)
