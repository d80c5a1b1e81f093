"""Calls with checkpoints replay, and their backward passes see all that the Python would when it runs again."""

import functools
import weakref

import pytest
from replays import reasons, reports

import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

CALLS = 8
plain = functools.partial(checkpoint, use_reentrant=False)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.dropout = nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Dropout(0.3)
        self.scale = 1.0

    def forward(self, x, shift=0):
        return self.dropout(self.norm(self.linear(x * self.scale) + shift).tanh())


def closure(net, x):
    mask = x.detach().abs()
    return plain(lambda x: net.second(net.first(x) * mask), x)


WAYS = {
    "modules": lambda net, x: plain(net.second.__call__, plain(net.first, x)),
    "keywords": lambda net, x: plain(functools.partial(net.first, shift=x.detach().sin()), net.second(x)),
    "closure": closure,
    "nested": lambda net, x: plain(lambda x: plain(net.first, net.second(x)).square(), x),
    "no draws": lambda net, x: net.second(plain(net.first.linear, net.second(x)).cos()),
    "new draws": lambda net, x: plain(net.first, x, preserve_rng_state=False),
    "autocast": lambda net, x: torch.autocast("cpu")(plain)(net.first.linear, x).float(),
}


class Net(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.first, self.second, self.way = Block(), Block(), way

    def forward(self, x):
        return self.way(self, x)


def trained(way, device, wrap, use=lambda net, at, y: y.sin().sum().backward(), is_whole=False):
    torch.manual_seed(0)
    net, found = Net(way).to(device), []
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    forward = net if is_whole else wrap(net)

    def step(x, at):
        optimizer.zero_grad()
        use(net, at, y := forward(x))
        optimizer.step()
        return y.detach()

    run = wrap(step) if is_whole else step
    for at in range(CALLS):
        x = torch.randn(5, 4).to(device).requires_grad_()
        found += [run(x, None if is_whole else at), x.grad]
    return found, net.state_dict(), torch.rand(2, device=device)


def replays_of(name, way, device, **options):
    before = reports().replays[name]
    got, wanted = (trained(way, device, wrap, **options) for wrap in (torch.compile, lambda function: function))
    assert_close(got, wanted, rtol=1e-3, atol=1e-4)
    return reports().replays[name] - before


@pytest.mark.parametrize("name", WAYS)
def test_backward_through_checkpoints_replays(name, device):
    assert replays_of("checkpointed_backward", WAYS[name], device) == CALLS - 5, reasons()


def test_checkpoints_replay_after_a_large_draw(device):
    def use(net, at, y):
        torch.rand(1 << 20)  # from here on, the generator keeps its state in a tensor
        y.sin().sum().backward()

    assert replays_of("checkpointed_backward", WAYS["modules"], device, use=use) == CALLS - 5, reasons()


@pytest.mark.parametrize("way", [WAYS["nested"], lambda net, x: checkpoint(net.first, x, use_reentrant=True)])
def test_a_whole_step_with_checkpoints_replays(way, device):
    assert replays_of("trained.<locals>.step", way, device, is_whole=True) >= CALLS - 4, reasons()


def second_derivative(net, y):
    (slope,) = torch.autograd.grad(y.sin().sum(), net.first.linear.weight, create_graph=True)
    slope.square().sum().backward()


BEFORE_BACKWARD = {
    "attribute": lambda net, y: setattr(net.first, "scale", 3.0),
    "weight": lambda net, y: net.first.linear.weight.data.mul_(2),
    "hook": lambda net, y: net.first.register_forward_pre_hook(lambda _, args: args[0] + 1),
    "hook on the result": lambda net, y: y.register_hook(torch.neg),
    "another pass": lambda net, y: y.sum().backward(retain_graph=True),
    "draw": lambda net, y: torch.rand(3, device=y.device),
    "second derivative": lambda net, y: second_derivative(net, net(y.detach())),
}


@pytest.mark.parametrize("name", BEFORE_BACKWARD)
def test_what_comes_before_backward_counts(name, device):
    def use(net, at, y):
        BEFORE_BACKWARD[name](net, y) if at == 6 else None
        y.sin().sum().backward()

    assert replays_of("checkpointed_backward", WAYS["modules"], device, use=use), reasons()


def test_a_closure_over_a_history_runs_as_python(device):
    def way(net, x):
        hidden = net.second(x)
        return plain(lambda x: net.first(x) * hidden, x)

    assert not replays_of("Net", way, device)


def test_a_replay_keeps_no_more_than_a_checkpoints_inputs(device):
    weight = torch.ones(6, device=device, requires_grad=True)
    compiled = torch.compile(lambda x, extra: plain(lambda x: (x * weight).exp().exp() * extra, x).sum())
    for _ in range(CALLS):
        watch = weakref.ref(extra := torch.ones(6, device=device))
        loss = compiled(torch.zeros(6, device=device), extra)
        del extra
        saved = getattr(getattr(loss.grad_fn, "folded", None), "_saved", None)
        sizes = saved and [storage.nbytes for storage in saved]
        loss.backward()
    assert sizes.count(24) == 1 and watch() is None
