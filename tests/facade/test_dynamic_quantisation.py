"""`quantize_dynamic` rounds as PyTorch does. EasyOCR calls it by default, and would hide a refusal."""

import pytest

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence


@pytest.mark.parametrize("dtype", ["qint8", "float16"])
@torch.no_grad()
def test_linear_layers(dtype, expect):
    model = nn.Sequential(nn.Linear(8, 6), nn.ReLU(), nn.Linear(6, 3, bias=False))
    quantised, x = torch.quantization.quantize_dynamic(model, {nn.Linear}, getattr(torch, dtype)), torch.randn(2, 3, 8)
    expect([quantised(each) for each in (x, x.abs(), -x.abs(), x * 1e-3, x * 0, x[:0])])
    expect([quantised.training, type(model[0]).__name__, len(list(quantised.parameters()))])
    expect.raises(lambda: quantised(x.double()))


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_recurrent_layers(kind, expect):
    model = nn.ModuleList([getattr(nn, kind)(4, 3, 2, batch_first=True, bidirectional=True)])
    assert torch.ao.quantization.quantize_dynamic(model, inplace=True) is model
    x = torch.randn(2, 3, 4)
    expect([model[0](x)[1], model[0](pack_padded_sequence(x, [2, 3], True, enforce_sorted=False))[0].data])


def test_a_name_chooses_the_layers_inside(expect):
    model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2)), nn.MultiheadAttention(2, 1))
    expect([name for name, _ in torch.ao.quantization.quantize_dynamic(model, {"1"}).named_parameters()])
