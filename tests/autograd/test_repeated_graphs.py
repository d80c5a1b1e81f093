"""A graph that comes again has its backward pass replayed. That must not show in any value, hook or error."""

import contextlib
import threading

import pytest
import variants

import torch
import torch.nn.functional as F
import torchless
from torch import nn

WARM = 4  # passes, of which the last two are replayed


@pytest.fixture
def replayed(monkeypatch):
    """Says whether the last pass was replayed. Under PyTorch, which only records, it agrees with the test."""
    if not torchless.is_active():
        return lambda expected: True
    from torchless.capture.eager import passes, repeats
    from torchless.core.dispatch import repeating

    answers = []
    variants.keep_caches()
    repeats._by_hash.cache_clear()
    monkeypatch.setattr(passes, "_repeats", repeats.Repeats())
    monkeypatch.setattr(repeating, "replay_pass", lambda *args: answers.append(found := passes.replay(*args)) or found)
    return lambda expected: answers[-1] is expected


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def chain_of_tags(x, w):
    total, tags = x[0], torch.randint(6, (3, 5))
    for t in range(1, 3):
        total = (total.unsqueeze(2) + w + x[t].unsqueeze(1)).logsumexp(1) + w[tags[t - 1], tags[t]][:, None]
    return total.mean()


def written_in_place(x, w):
    y = x * 2
    y[1] = w[:5].tanh()
    return y.relu_().index_add(0, torch.tensor([2, 0]), x[:2]).cumsum(1).std()


def in_parts(x, w):
    first, second = F.linear(x, w).chunk(2, -1)
    return (torch.stack(first.unbind(1)[::2]).sin().sum() + (second * torch.cat([first[1:], first[:1]])).sum()).abs()


PROGRAMS = {
    "layers": lambda x, w: F.cross_entropy(F.dropout(F.linear(x, w, w[0]).relu(), 0.3)[0], torch.randint(6, (5,))),
    "norms": lambda x, w: F.batch_norm(F.layer_norm(x, [6], w[0]), None, None, w[1, :5], training=True).pow(3).sum(),
    "convolution": lambda x, w: F.group_norm(F.conv1d(x, w[:4, :5, None]), 2).pow(3).sum(),
    "attention": lambda x, w: F.scaled_dot_product_attention(x[None] @ w, x[None], x[None]).square().sum(),
    "vectors": lambda x, w: (w @ x[0, 0]).dot(x[1, 1]).sigmoid(),
    "half precision": lambda x, w: (x.bfloat16()[torch.randint(3, (4,))] * w[0].bfloat16()).float().sum(),
    "tags": chain_of_tags,
    "writes": written_in_place,
    "parts": in_parts,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_gradients_follow_new_values(name, replayed, expect):
    for _ in range(WARM):
        x, w = leaf(3, 5, 6), leaf(6, 6)
        PROGRAMS[name](x, w).backward()
    assert replayed(True)
    expect([x.grad, w.grad], **({"rtol": 2e-2, "atol": 2e-2} if "half" in name else {"rtol": 1e-4, "atol": 1e-4}))


@pytest.mark.parametrize("name", PROGRAMS)
def test_replay_has_the_bits_of_the_first_pass(name, replayed):
    found = []
    for _ in range(WARM):
        torch.manual_seed(0)
        x, w = leaf(3, 5, 6), leaf(6, 6)
        found.append(torch.autograd.grad(PROGRAMS[name](x, w), (x, w)))
    assert replayed(True)
    assert all(map(torch.equal, found[0], found[-1]))


def test_deferred_activations_have_the_bits_of_the_first_pass(replayed):
    model, x = nn.Sequential(nn.Linear(16, 128), nn.ReLU(), nn.Linear(128, 128), nn.GELU()), torch.randn(80, 16)
    found = [torch.autograd.grad(model(x).square().mean(), [*model.parameters()]) for _ in range(WARM)]
    assert replayed(True)
    assert all(map(torch.equal, found[0], found[-1]))


def test_operands_may_move_and_share_memory(replayed, expect):
    rows, w = torch.randn(8, 4), leaf(4)
    for first, second in [(0, 0)] * WARM + [(5, 2)]:
        (gradient,) = torch.autograd.grad(((w * rows[first]).sin() * rows[second]).sum(), w)
    assert replayed(True)
    expect(gradient)


def test_gradients_accumulate_and_share_no_memory(replayed, expect):
    a, b, seed = leaf(4), leaf(4), torch.randn(4)
    for step in range(WARM + 1):
        if step == WARM - 1:
            a.grad = b.grad = None
        (a + b).exp().backward(seed)
    assert replayed(True)
    a.grad.zero_()
    expect([b.grad, seed])


def test_only_the_way_to_the_inputs_is_freed(replayed, expect):
    a, b, unused = leaf(4), leaf(4), leaf(4)
    for _ in range(WARM):
        first, second = a.exp(), b.exp()
        found = torch.autograd.grad((first + second).sum(), [a, unused], allow_unused=True)
    assert replayed(True)
    second.sum().backward()
    expect([found, a.grad, b.grad])
    expect.raises(lambda: first.sum().backward())


def test_retained_graph_takes_new_seeds(replayed, expect):
    x = leaf(WARM)
    y = x.softmax(0)
    expect([torch.autograd.grad(y, x, row, retain_graph=True)[0] for row in torch.eye(WARM)])
    assert replayed(True)


def warmed(between=lambda x, w, y: None):
    """The last pass has `between` before it."""
    for step in range(WARM + 1):
        x, w = leaf(4), leaf(4)
        loss = (y := x * w).sin().sum()
        with (step == WARM and between(x, w, y)) or contextlib.nullcontext():
            loss.backward()
    return x, w, loss


def test_second_pass_and_overwritten_tensor_raise(replayed, expect):
    expect.raises(warmed()[2].backward)
    expect.raises(lambda: warmed(lambda x, w, y: y.detach().zero_() is None))


def test_new_data_is_read(replayed, expect):
    expect(warmed(lambda x, w, y: setattr(w, "data", torch.ones(4)))[0].grad)


def negate(x):
    x.grad.neg_()


HOOKS = {
    "leaf": lambda x, w, y: x.register_hook(torch.neg),
    "result": lambda x, w, y: y.register_hook(torch.neg),
    "node": lambda x, w, y: y.grad_fn.register_prehook(lambda gradients: (-gradients[0],)),
    "accumulated": lambda x, w, y: x.register_post_accumulate_grad_hook(negate),
}


@pytest.mark.parametrize("name", HOOKS)
def test_hooks_run(name, replayed, expect):
    x, w, _ = warmed(lambda *tensors: HOOKS[name](*tensors) is None)
    assert replayed(False)
    expect([x.grad, w.grad])


def test_mode_sees_the_steps(replayed, expect):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Counting(TorchDispatchMode):
        products = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.products += func is torch.ops.aten.mul.Tensor
            return func(*args, **(kwargs or {}))

    for mode in (modes := [Counting() for _ in range(WARM)]):
        warmed(lambda *_, mode=mode: mode)
    expect([mode.products >= 2 for mode in modes])


def test_index_that_went_out_of_range_raises(replayed, expect):
    x, index = leaf(4), torch.tensor([1, 2])
    for _ in range(WARM):
        x[index].sin().sum().backward()
    assert replayed(True)
    loss = x[index].sin().sum()
    index.data[0] = 9
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        loss.backward()
    expect([x.grad, x[torch.tensor([0])]])


def test_threads_replay_one_graph_at_once(replayed):
    def work(scale, wrong):
        for _ in range(200):
            x = torch.full((50,), scale, requires_grad=True)
            wrong += torch.autograd.grad((x * x * x).sum(), x)[0].ne(3 * scale**2).nonzero().tolist()

    wrong = []
    threads = [threading.Thread(target=work, args=(float(scale), wrong)) for scale in range(1, 5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert replayed(True)
    assert not wrong


@pytest.mark.parametrize("size", [3, 9000])
def test_numbers_may_change_from_pass_to_pass(size, replayed, expect):
    x, found = leaf(size), []
    for factor, limit in [(2.0, 0.5), (3, 0.25), (-0.0, 1.0), (True, 0.75), (1e-3, 0.1), (-7, 2.0)]:
        loss = ((x * factor).clamp(max=limit) / (1 + limit)).sin().sum()
        found.append(torch.autograd.grad(loss, x)[0][:3].clone())
    assert replayed(True)
    expect(found)
