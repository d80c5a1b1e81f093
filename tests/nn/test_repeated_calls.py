"""A small recurrent or attention layer that is called again has its launches replayed. That must not show."""

import pytest

import torch
import torchless
from torch import nn

CALLS = 6


@pytest.fixture
def replays(monkeypatch):
    """Says whether any call was replayed. Under PyTorch, which only records, it agrees with the test."""
    if not torchless.is_active():
        return lambda expected: True
    from torchless.capture.eager import calls, repeats
    from torchless.core.dispatch import repeating

    answers = []
    repeats._by_hash.cache_clear()
    monkeypatch.setattr(calls, "_repeats", repeats.Repeats())
    monkeypatch.setattr(repeating, "replay_call", lambda *args: answers.append(found := calls.replay(*args)) or found)
    return lambda expected: any(answers) is expected


RECURRENT = {
    "gru": lambda: nn.GRU(3, 4, 2),
    "lstm": lambda: nn.LSTM(3, 4, bidirectional=True, bias=False),
    "projected": lambda: nn.LSTM(3, 4, 2, proj_size=2),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("steps", [1, 5])
@pytest.mark.parametrize("name", RECURRENT)
def test_stream_follows_its_state_and_weights(name, steps, replays, expect):
    layer, state, outputs = RECURRENT[name](), None, []
    with torch.no_grad():
        for frames in torch.randn(CALLS, steps, 2, 3):
            output, state = layer(frames, state)
            outputs.append(output)
            layer.weight_hh_l0.mul_(1.5)
    assert replays(True)
    expect([torch.stack(outputs), state], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("need_weights", [True, False])
def test_attention_follows_its_mask(need_weights, replays, expect):
    layer, found = nn.MultiheadAttention(8, 2).eval(), []
    with torch.no_grad():
        for padded in range(CALLS):
            query, memory = torch.randn(3, 1, 8), torch.randn(7, 1, 8)
            mask = (torch.arange(7) >= 7 - padded)[None]
            found.append(layer(query, memory, memory, mask, need_weights))
    assert replays(True)
    expect(found[-2:], rtol=1e-4, atol=1e-5, strides=False)


def test_dropout_draws_once_for_each_call(replays, expect):
    layer, frames = nn.GRU(3, 4, 2, dropout=0.5), torch.randn(1, 2, 3)
    with torch.no_grad():
        outputs = torch.stack([layer(frames)[0] for _ in range(CALLS)])
    assert replays(False)
    expect([outputs, torch.rand(2)], rtol=1e-4, atol=1e-5)


def test_a_call_that_needs_gradients_has_them(replays, expect):
    layer, frames = nn.GRU(3, 4), torch.randn(1, 2, 3)
    with torch.no_grad():
        for _ in range(CALLS):
            layer(frames)
    layer(frames)[0].sum().backward()
    expect(layer.weight_ih_l0.grad, rtol=1e-4, atol=1e-5)
