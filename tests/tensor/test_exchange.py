"""`torchless.to_tinygrad` and `from_tinygrad`."""

import os
import shutil

import pytest
import tinygrad

import torch
import torchless
from torchless.engine.backends import discovery
from torchless.engine.runtime.totals import totals

HAS_CLANG = shutil.which(os.environ.get("CC", "clang"))


@pytest.fixture
def place(device):
    if not HAS_CLANG and (device == "cpu" or discovery.gpus()[0].is_host):
        pytest.skip("tinygrad's own CPU device needs clang")
    return device


def test_a_layer_in_tinygrad_between_two_in_torch_never_visits_the_host(place, device, monkeypatch):
    x, weight = torch.arange(6.0).view(3, 2).to(place).t(), torch.ones(3, 2).to(place)
    if place == "cuda":
        monkeypatch.setattr(discovery.gpus()[0], "upload", None)
    before = totals.read_backs

    @torch.compile(mode="reduce-overhead")
    def model(x):
        hidden = torchless.to_tinygrad(x + 1) @ torchless.to_tinygrad(weight)
        return torchless.from_tinygrad(hidden[1:]) * 2

    result = model(x)
    assert totals.read_backs == before
    monkeypatch.undo()
    assert (result.device, result.tolist()) == (x.device, [[24, 24]])


@pytest.mark.parametrize("values", [3, [[]], [True, False], [1.5]])
def test_the_way_there_and_back_keeps_the_values_of_that_moment(values, place, device):
    original = torch.tensor(values, device=place)
    there = torchless.to_tinygrad(original)
    original.zero_()
    torch.testing.assert_close(torchless.from_tinygrad(there), torch.tensor(values, device=place))


def test_what_cannot_be_exchanged_is_named():
    with pytest.raises(TypeError, match="not list"):
        torchless.to_tinygrad([1])
    with pytest.raises(TypeError, match="expected a tinygrad Tensor"):
        torchless.from_tinygrad(torch.ones(1))
    with pytest.raises(NotImplementedError, match="no data"):
        torchless.to_tinygrad(torch.ones(1, device="meta"))
    with pytest.raises(torchless.UnsupportedError, match="complex64"):
        torchless.to_tinygrad(torch.tensor(1j))
    elsewhere = tinygrad.Tensor.empty(1, device="NULL")
    with pytest.raises(torchless.DeviceError, match=r"NULL.*move it to CPU"):
        torchless.from_tinygrad(elsewhere)
    if not HAS_CLANG:
        with pytest.raises(torchless.DeviceError, match="need clang"):
            torchless.to_tinygrad(torch.ones(1))
