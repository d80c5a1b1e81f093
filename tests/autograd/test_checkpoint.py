"""A checkpointed function runs twice, under the same random and autocast state, and gives the plain gradients."""

import pytest

import torch
from torch.utils.checkpoint import CheckpointError, checkpoint, checkpoint_sequential

both_kinds = pytest.mark.parametrize("reentrant", [True, False], ids=["reentrant", "recorded"])


@both_kinds
def test_random_draws_repeat(reentrant, device):
    def run(wrapper):
        torch.manual_seed(0)
        x, weight = (torch.randn(4).to(device).requires_grad_() for _ in range(2))
        wrapper(lambda x, scale: (x * weight * torch.rand(4, device=device)).exp() * scale, x, 2).sum().backward()
        return x.grad.tolist(), weight.grad.tolist(), torch.rand(1, device=device).item()

    assert run(lambda *args: checkpoint(*args, use_reentrant=reentrant)) == run(lambda f, *args: f(*args))


@both_kinds
def test_nested_under_autocast(reentrant, expect):
    x, weight, calls = torch.randn(2, 2, requires_grad=True), torch.randn(2, 2, requires_grad=True), []

    def inner(x):
        calls.append(torch.is_autocast_enabled("cpu"))
        return (x @ weight).tanh()

    def outer(x):
        return checkpoint(inner, x.exp(), use_reentrant=reentrant).float().exp()

    with torch.autocast("cpu"):
        loss = checkpoint(outer, x, use_reentrant=reentrant).sum()
    loss.backward()
    expect([x.grad, weight.grad, calls], rtol=2e-2, atol=2e-2)


@both_kinds
def test_sequential(reentrant, expect):
    x = torch.randn(3, requires_grad=True)
    checkpoint_sequential([torch.tanh, torch.exp] * 2 + [torch.tanh], 2, x, use_reentrant=reentrant).sum().backward()
    expect(x.grad)


def test_a_different_second_run_is_an_error():
    x, lengths = torch.ones(3, requires_grad=True), [2, 3]
    with pytest.raises(CheckpointError):
        checkpoint(lambda x: x[: lengths.pop()].exp(), x, use_reentrant=False).sum().backward()


def test_changed_inputs_and_unsupported_calls(expect):
    x = torch.ones(3, requires_grad=True)
    hidden = x * 2
    loss = checkpoint(torch.exp, hidden, use_reentrant=False).sum()
    hidden.add_(1)
    expect.raises(loss.backward)
    expect.raises(lambda: torch.autograd.grad(checkpoint(torch.exp, x, use_reentrant=True).sum(), x))


def test_device_states_rewind_the_gpus_of_some_tensors(device):
    x = torch.empty(4, device=device)
    gpus, states = torch.utils.checkpoint.get_device_states(x, "no tensor")
    first = torch.rand_like(x).tolist()
    torch.utils.checkpoint.set_device_states(gpus, states)
    assert (gpus, torch.rand_like(x).tolist() == first) == (([0], True) if device == "cuda" else ([], False))


def test_options_that_do_not_apply_are_refused(expect):
    x = torch.ones(2, requires_grad=True)
    expect.raises(lambda: checkpoint(torch.sin, x, use_reentrant=False, determinism_check="strict"))
    expect.raises(lambda: checkpoint(torch.sin, x, use_reentrant=True, debug=True))
    expect.raises(lambda: checkpoint(torch.sin, x, use_reentrant=False, debug=True, context_fn=tuple))
    expect.raises(lambda: checkpoint_sequential([torch.sin] * 2, 2, x, use_reentrant=False, early_stop=False))


def test_the_determinism_check_can_be_turned_off(expect):
    def gradient(check):
        shapes, x = iter([(2,), (1, 2)]), torch.ones(2, requires_grad=True)
        result = checkpoint(lambda x: x.view(next(shapes)).sin(), x, use_reentrant=False, determinism_check=check)
        return torch.autograd.grad(result.sum(), x)

    expect(gradient("none"))
    with pytest.raises(CheckpointError):
        gradient("default")


def test_second_run_stops_before_the_last_linear_layer(expect):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Counting(TorchDispatchMode):
        layers = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.layers += func is torch.ops.aten.addmm.default
            return func(*args, **(kwargs or {}))

    model = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 3))
    loss = checkpoint(model, torch.randn(2, 3, 4), use_reentrant=False).square().sum()
    with Counting() as mode:
        loss.backward()
    expect([mode.layers, [parameter.grad for parameter in model.parameters()]])


def test_block_that_ends_in_a_convolution(device, expect):
    model = torch.nn.Sequential(torch.nn.Conv1d(2, 3, 2), torch.nn.Tanh(), torch.nn.Conv1d(3, 2, 2)).to(device)
    result = checkpoint(model, torch.randn(2, 2, 6).to(device), use_reentrant=False)
    result.mul_(2).square().sum().backward()
    expect([parameter.grad for parameter in model.parameters()])
