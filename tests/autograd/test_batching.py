import pytest

import torch
import torch.nn.functional as F
from torch import func, nn


def network(device):
    images = nn.Conv2d(2, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.SiLU(), nn.MaxPool2d(2)
    return nn.Sequential(*images, nn.Flatten(), nn.Linear(16, 3), nn.LayerNorm(3)).to(device)


def test_the_function_runs_once(device, expect):
    calls, layers = [], network(device)
    result = torch.vmap(lambda x: calls.append(x.shape) or layers(x), 1, 2)(torch.randn(1, 5, 2, 4, 4).to(device))
    result.square().mul(result).sum().backward()
    expect([calls, result, layers[0].weight.grad], rtol=1e-3, atol=1e-4)


def test_a_gradient_for_each_sample(device, expect):
    layers = network(device)
    weights = {name: each.detach() for name, each in layers.named_parameters()}

    def loss(weights, x, label):
        return F.cross_entropy(func.functional_call(layers, weights, (x[None],)), label[None])

    inputs = torch.randn(3, 2, 4, 4).to(device), torch.tensor([0, 2, 1], device=device)
    expect(torch.vmap(func.grad_and_value(loss), (None, 0, 0))(weights, *inputs), rtol=1e-3, atol=1e-4)


def test_an_ensemble(device, expect):
    members = [nn.Sequential(nn.Embedding(5, 4), nn.Conv1d(3, 2, 2), nn.Linear(3, 2)).to(device) for _ in range(3)]
    weights, _ = func.stack_module_state(members)
    tokens = torch.tensor([[1, 4, 1]], device=device)
    result = torch.vmap(lambda own: func.functional_call(members[0], own, (tokens,)))(weights)
    expect(
        [result, torch.autograd.grad(result.square().sum(), list(weights.values()))],
        rtol=1e-4,
        atol=1e-5,
        strides=False,
    )


def test_writes_and_indices_follow_their_samples(device, expect):
    def function(x, at):
        result = x.new_zeros(2, 4)
        result[0, at] = x[at] + 1
        result[1, 1:].copy_(x.flip(0)[:3])
        return (result * 2).view(-1), x.half()[:2] * x.double()[0]

    inputs = torch.randn(4, 3).to(device), torch.tensor([3, 0, 1], device=device)
    expect(torch.vmap(function, (1, 0))(*inputs), strides=False)


@pytest.mark.parametrize("randomness", ["same", "different"])
@pytest.mark.parametrize("chunk_size", [None, 2])
def test_randomness(randomness, chunk_size, expect):
    def noisy(x):
        return torch.randn(4) + x, torch.rand_like(x), F.dropout(x, 0.5), torch.randint(9, (2,))

    expect(
        [torch.vmap(noisy, randomness=randomness, chunk_size=chunk_size)(torch.ones(3, 4)), torch.rand(1)],
        strides=False,
    )


def test_what_has_no_meaning_for_a_batch_is_an_error(expect):
    x, shared = torch.randn(3, 4), torch.zeros(4)
    for function in (torch.rand_like, torch.nonzero, shared.add_, lambda x: x if x[0] > 0 else -x):
        expect.raises(lambda function=function: torch.vmap(function)(x))
    expect.raises(lambda: torch.vmap(torch.sin, out_dims=None)(x))
    expect(torch.vmap(lambda x: (x, shared), out_dims=(1, None))(x))


def test_gradients_for_a_batch_of_vectors(device, expect):
    x = torch.randn(4).to(device).requires_grad_()
    result = x.softmax(0)[1:] * x[:3]
    expect(torch.autograd.grad(result, x, torch.randn(2, 3).to(device), is_grads_batched=True))
