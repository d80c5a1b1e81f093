"""`torchless.register_op`. To record what the ops should give, PyTorch runs the same functions on its own tensors."""

import importlib
import os
import subprocess
import sys

import pytest

import torch
import torch.nn.functional as F
import torchless

FORMS = [(torch, "softclip"), (torch.Tensor, "softclip"), (torch.Tensor, "softclip_"), (F, "blend")]


def softclip(input, limit=1.0):
    return (input / limit).tanh() * limit


def blend(inputs, weight, *, dim):
    return (inputs[0] * weight + inputs[1]).sum(dim)


@pytest.fixture(autouse=True)
def ops():
    if torchless.is_active():
        torchless.register_op("softclip")(softclip)
        torchless.register_op("torch.nn.functional.blend")(blend)
    else:
        torch.softclip, torch.Tensor.softclip, F.blend = softclip, softclip, blend
        torch.Tensor.softclip_ = lambda input, limit: input.copy_(softclip(input, limit))
    yield
    for owner, name in FORMS:
        delattr(owner, name)


def test_forms(device, expect):
    x = torch.randn(3, 4).to(device)
    expect([torch.softclip(x), x.t()[1:].softclip(limit=0.5), x.to("meta").softclip(), x[:0].softclip()], strides=False)
    x[1].softclip_(0.5)
    expect(x)


def test_gradients(device, expect):
    a, b, weight = (torch.randn(shape).to(device).requires_grad_() for shape in ((2, 3), (2, 3), (3,)))
    result = F.blend([a.softclip(2), b], weight, dim=1)
    expect([result, torch.autograd.grad(result.square().sum(), [a, b, weight])], strides=False)


def test_tinygrad_needs_no_default_device():
    script = (
        "import os, torch, torchless; torchless.register_op('halved')(lambda x: x / 2); "
        "print(torch.ones(1).halved().item(), os.environ.get('DEV'))"
    )
    environment = {name: value for name, value in os.environ.items() if name != "DEV"} | {"TORCHLESS": "1"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "0.5 None\n"


def test_mistakes_are_refused():
    with pytest.raises(ValueError, match=r"already has torch\.tanh"):
        torchless.register_op("tanh")
    with pytest.raises(TypeError, match="name"):
        torchless.register_op(softclip)
    with pytest.raises(TypeError, match="takes tensors"):
        torch.ones(1).softclip(object())


@pytest.mark.parametrize("module", ["torch", "torch.nn.functional", "torch.linalg", "torch.fft", "torch.special"])
def test_the_error_for_a_missing_op_points_here(module):
    with pytest.raises(AttributeError, match=rf"module '{module}' has no attribute 'gone'.*register_op"):
        importlib.import_module(module).gone()


def test_an_op_follows_the_settings_that_it_reads():
    settings, x = {"scale": 2.0}, torch.ones(2, requires_grad=True)
    torchless.register_op("torch.scaled_by_setting")(lambda input: input * settings["scale"])
    first = torch.scaled_by_setting(x)
    settings["scale"] = 3.0
    assert torch.scaled_by_setting(x).tolist() == [3, 3]
    assert (first.tolist(), torch.autograd.grad(first.sum(), x)[0].tolist()) == ([2, 2], [2, 2])
