"""A small recurrent or attention layer that is called again runs as one variant. That must not show."""

import pytest

import torch
from torch import nn

CALLS = 6


RECURRENT = {
    "gru": lambda: nn.GRU(3, 4, 2),
    "lstm": lambda: nn.LSTM(3, 4, bidirectional=True, bias=False),
    "projected": lambda: nn.LSTM(3, 4, 2, proj_size=2),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("steps", [1, 5])
@pytest.mark.parametrize("name", RECURRENT)
def test_stream_follows_its_state_and_weights(name, steps, traced, expect):
    layer, state, outputs = RECURRENT[name](), None, []
    with torch.no_grad():
        for frames in torch.randn(CALLS, steps, 2, 3):
            output, state = layer(frames, state)
            outputs.append(output)
            layer.weight_hh_l0.mul_(1.5)
    assert traced("run_layers")
    expect([torch.stack(outputs), state], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("need_weights", [True, False])
def test_attention_follows_its_mask(need_weights, traced, expect):
    layer, found = nn.MultiheadAttention(8, 2).eval(), []
    with torch.no_grad():
        for padded in range(CALLS):
            query, memory = torch.randn(3, 1, 8), torch.randn(7, 1, 8)
            mask = (torch.arange(7) >= 7 - padded)[None]
            found.append(layer(query, memory, memory, mask, need_weights))
    assert traced("attend")
    expect(found[-2:], rtol=1e-4, atol=1e-5, strides=False)


def test_dropout_draws_once_for_each_call(traced, expect):
    layer, frames = nn.GRU(3, 4, 2, dropout=0.5), torch.randn(1, 2, 3)
    with torch.no_grad():
        outputs = torch.stack([layer(frames)[0] for _ in range(CALLS)])
    assert traced("run_layers")
    expect([outputs, torch.rand(2)], rtol=1e-4, atol=1e-5)


def test_a_call_that_needs_gradients_has_them(traced, expect):
    layer, frames = nn.GRU(3, 4), torch.randn(1, 2, 3)
    with torch.no_grad():
        for _ in range(CALLS):
            layer(frames)
    layer(frames)[0].sum().backward()
    expect(layer.weight_ih_l0.grad, rtol=1e-4, atol=1e-5)
