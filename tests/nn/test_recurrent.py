"""Recurrent layers, which on the CPU take a whole sequence in one kernel."""

import functools

import pytest

import torch
from torch import nn

LOOSE = {"rtol": 1e-4, "atol": 2e-5}  # float32 sums over many steps, in another order than PyTorch's
KINDS = {"lstm": nn.LSTM, "gru": nn.GRU, "tanh": nn.RNN, "relu": functools.partial(nn.RNN, nonlinearity="relu")}


def sampled(tensors):
    return [tensor.flatten()[:: tensor.numel() // 7 + 1] for tensor in tensors]


def run(layer, input, state):
    output, last = layer(input, tuple(state) if len(state) == 2 else state[0])
    return [output, *last] if len(state) == 2 else [output, last]


@pytest.mark.parametrize(("steps", "batch", "size", "bias"), [(5, 8, 37, True), (1, 1, 2, False), (3, 2, 256, True)])
@pytest.mark.parametrize("kind", KINDS)
def test_outputs_and_gradients(kind, steps, batch, size, bias, expect):
    layer = KINDS[kind](3, size, num_layers=2, bias=bias, batch_first=True, bidirectional=True)
    input = torch.randn(batch, steps, 3, requires_grad=True)
    state = [torch.randn(4, batch, size, requires_grad=True) for _ in range(1 + (kind == "lstm"))]
    results = run(layer, input, state)
    found = torch.autograd.grad(results, [input, *state, *layer.parameters()], [*map(torch.randn_like, results)])
    expect(sampled([*results, *found]), **LOOSE)
    with torch.no_grad():
        expect(sampled(run(layer, input, state)), **LOOSE)


@pytest.mark.parametrize("kind", KINDS)
def test_a_gradient_penalty_through_two_calls(kind, expect):
    layer, input = KINDS[kind](3, 4), torch.randn(3, 2, 3, requires_grad=True)
    output = layer(input * 2, layer(input)[1])[0]
    (slope,) = torch.autograd.grad(output.square().sum(), input, create_graph=True)
    expect(sampled([slope, *torch.autograd.grad(slope.square().sum(), [*layer.parameters()])]), **LOOSE)


def test_compiled_calls_see_new_inputs_and_weights(expect):
    layer = nn.GRU(3, 5)
    compiled = torch.compile(layer, backend="eager")
    for _ in range(6):
        layer.zero_grad()
        output = compiled(torch.randn(4, 2, 3))[0]
        output.square().sum().backward()
        with torch.no_grad():
            layer.weight_hh_l0 -= layer.weight_hh_l0.grad
            expect(sampled([output.detach(), layer.bias_hh_l0.grad, compiled(torch.ones(4, 2, 3))[1]]), **LOOSE)
