"""Losses and recurrent layers whose loops over rows or time are inside kernels."""

import pytest

import torch
from torch.nn import functional


def noise(device, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device)


@pytest.mark.parametrize("name", ["cross_entropy", "nll_loss"])
def test_class_losses_and_two_derivatives(name, expect):
    scores, target = noise("cpu", 5, 4).t().requires_grad_(), torch.tensor([4, 1, 0, 1])
    for reduction in ("mean", "sum"):
        loss = getattr(functional, name)(scores, target, ignore_index=1, reduction=reduction)
        (plain,) = torch.autograd.grad(loss * 3, scores, retain_graph=True)
        (first,) = torch.autograd.grad(loss**2, scores, create_graph=True)
        (second,) = torch.autograd.grad(first.square().sum(), scores)
        expect([each.detach().contiguous() for each in (loss, plain, first, second)])


def test_cross_entropy_with_nothing_to_count(device, expect):
    scores = noise(device, 2, 3).requires_grad_()
    loss = functional.cross_entropy(scores, torch.full((2,), -100, device=device))
    loss.backward()
    expect([loss, scores.grad])


def test_the_first_stray_class_is_named():
    with pytest.raises(IndexError, match="Target 7 is out of bounds"):
        functional.cross_entropy(torch.zeros(3, 4), torch.tensor([1, 7, -1]))


def test_ctc_with_short_empty_and_impossible_sequences(device, expect):
    scores = noise(device, 7, 4, 5).requires_grad_()
    labels = torch.tensor([[1, 1, 2], [3, 4, 0], [0, 0, 0], [2, 2, 2]], device=device)
    lengths = [7, 3, 4, 4], [3, 2, 0, 3]
    loss = functional.ctc_loss(scores.log_softmax(2), labels, *lengths, reduction="none", zero_infinity=True)
    (gradient,) = torch.autograd.grad(loss, scores, noise(device, 4), create_graph=True)
    expect([loss, gradient.contiguous()])
    expect.raises(gradient.square().sum().backward)


def test_ctc_with_many_labels_and_undefined_gradients(expect):
    scores, labels = noise("cpu", 300, 3, 4).mul(4).round().div(4) - 2, (torch.arange(3 * 140) // 2 % 3).view(3, 140)
    scores[1, 1, 2], labels[1:, 2:] = -torch.inf, -100
    scores = scores.double().requires_grad_()
    loss = functional.ctc_loss(scores, labels, [300, 5, 1], [140, 2, 2], blank=3, reduction="none")
    (gradient,) = torch.autograd.grad(loss.sum(), scores)
    expect([loss, gradient[:3, 1:].contiguous(), gradient[::60, 0].contiguous()])


def test_ctc_refuses_a_label_that_is_no_class():
    with pytest.raises(RuntimeError, match="index 4 is out of bounds"):
        functional.ctc_loss(torch.zeros(3, 1, 4), torch.tensor([[1, 4]]), [3], [2])


@pytest.mark.parametrize(("name", "units", "batch"), [("LSTM", 259, 3), ("GRU", 345, 50)])
def test_a_wide_recurrent_layer(name, units, batch, expect):
    torch.manual_seed(0)
    layer, x = getattr(torch.nn, name)(3, units, bidirectional=name == "LSTM"), noise("cpu", 9, batch, 3)
    start = noise("cpu", 1 + (name == "LSTM"), batch, units).requires_grad_()
    output, _ = layer(x, (start, start * 2) if name == "LSTM" else start)
    (output * noise("cpu", *output.shape)).mean().backward()
    found = output[[0, -1], -1, -4:], start.grad[:, -1, -4:] * 1e3, layer.weight_hh_l0.grad[::200, -2:] * 1e3
    expect([each.detach().contiguous() for each in found])


@pytest.mark.parametrize(("name", "units", "lengths"), [("GRU", 29, [2, 7, 1, 7, 3] * 4), ("LSTM", 500, [9, 4, 6])])
def test_packed_sequences_in_both_directions(name, units, lengths, expect):
    torch.manual_seed(0)
    layer, x = getattr(torch.nn, name)(3, units, bidirectional=name == "GRU"), noise("cpu", 9, len(lengths), 3)
    start = noise("cpu", 1 + (name == "GRU"), len(lengths), units).requires_grad_()
    sequences = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
    output, last = layer(sequences, (start, start * 2) if name == "LSTM" else start)
    output, _ = torch.nn.utils.rnn.pad_packed_sequence(output)
    (output * noise("cpu", *output.shape)).sum().add(last[-1].square().sum()).backward()
    found = output[::3, :2, -2:], last[0][..., -3:, -2:], start.grad[:, :3, -2:], layer.weight_hh_l0.grad[::400, -2:]
    expect([each.detach().contiguous() for each in found], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell"])
def test_a_cell_and_two_derivatives(name, device, expect):
    torch.manual_seed(0)
    cell, x, state = getattr(torch.nn, name)(2, 3).to(device), noise(device, 2, 2, 2).requires_grad_(), None
    for each in x:
        state = cell(each, state)
    loss = state[-1].square().sum()
    plain = torch.autograd.grad(loss, [x, cell.weight_hh], retain_graph=True)
    (first,) = torch.autograd.grad(loss, x, create_graph=True)
    second = torch.autograd.grad(first.square().sum(), cell.bias_hh)
    expect([each.detach().contiguous() for each in (*state, *plain, first, *second)])


def test_batch_sizes_that_do_not_fit_the_rows():
    with pytest.raises(RuntimeError):
        torch.nn.GRU(3, 4)(torch.nn.utils.rnn.PackedSequence(torch.zeros(5, 3), torch.tensor([3, 3, 3])))


def test_routing_to_experts(device, expect):
    scores = noise(device, 3, 8).round()
    scores[0, 2] = torch.nan
    expect(list(scores.sort(stable=True, descending=True)))
    expect(torch.histc(torch.tensor([0, 3, 3, 7, 7.5, -1, torch.nan], device=device), 8, 0, 7))
