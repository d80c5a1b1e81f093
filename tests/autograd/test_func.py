"""torch.vmap and the other function transforms."""

import pytest

import torch
import torch._dynamo._trace_wrapped_higher_order_op

MAPPED = {
    "elementwise": lambda row, weights: (row * weights).sin() + row[0],
    "reduction": lambda row, weights: {"dot": row @ weights, "both": (row.sum(), row + weights)},
    "promotion": lambda row, weights: row[0].double() * weights,
    "gather": lambda row, weights: row[(row > 0).long()] + weights[(row[1] > 0).long()],
    "in_place": lambda row, weights: row.clone().mul_(weights),
}


@pytest.mark.parametrize("name", MAPPED)
def test_vmap(name, expect):
    expect(torch.vmap(MAPPED[name], in_dims=(1, None), out_dims=-1)(torch.randn(3, 4), torch.randn(3)), strides=False)


def test_a_mask_of_nested_vmaps_is_computed_in_one_call(device, expect):
    groups, calls = torch.tensor([[0, 0, 1, -1], [-1, 2, 2, 2]], device=device), []

    def mask(batch, query, key):
        calls.append(batch)
        same = (groups[batch, query] == groups[batch, key]) & (groups[batch, key] >= 0)
        return query.new_zeros((), dtype=torch.bool) | (abs(query - key) < 1).to(query.device) | same

    for dims in (None, None, 0), (None, 0, None), (0, None, None):
        mask = torch.vmap(mask, in_dims=dims)
    with torch._dynamo._trace_wrapped_higher_order_op.TransformGetItemToIndex():
        expect(mask(*(torch.arange(size, device=device) for size in (2, 4, 4))))
    assert len(calls) == 1


def test_vmap_refuses(expect):
    expect.raises(lambda: torch.vmap(torch.add)(torch.ones(2), torch.ones(3)))
    expect.raises(lambda: torch.vmap(torch.sin, in_dims=1)(torch.ones(2)))
    expect.raises(lambda: torch.vmap(lambda x: 1.0)(torch.ones(2)))
    expect.raises(lambda: torch.vmap(lambda x: x + torch.rand(()))(torch.ones(2)))


def test_gradients_of_each_sample(expect):
    layer = torch.nn.Linear(3, 2)
    weights = {name: weight.detach() for name, weight in layer.named_parameters()}
    gradient = torch.func.grad(lambda weights, x: torch.func.functional_call(layer, weights, x).square().sum())
    found = torch.vmap(gradient, in_dims=(None, 0))(weights, torch.randn(4, 3))
    expect([found, found["bias"].requires_grad])


def test_transforms_compose(expect):
    x = torch.tensor(0.7)
    expect(torch.func.grad(torch.func.grad(torch.sin))(x))
    expect(torch.func.grad_and_value(lambda a, b: (a * b, a + 1), argnums=(0, 1), has_aux=True)(x, x + 1))
    expect(torch.func.jvp(torch.mul, (x, x + 1), (x + 2, x + 3)))


def test_jacobians_of_nested_values(expect):
    def function(a, b):
        return {"product": a * b["x"], "sum": a.sum()}, a + 1

    func, a, b = torch.func, torch.randn(2), {"x": torch.randn(2)}
    value, pull_back, aux = func.vjp(function, a, b, has_aux=True)
    found = [value, aux, pull_back(value), func.jvp(function, (a, b), (a, b), has_aux=True)]
    found += [func.jacrev(function, (0, 1), has_aux=True)(a, b), func.jacfwd(function, 1, has_aux=True)(a, b)]
    found += [func.hessian(lambda x: (x * x * x).sum())(a), torch.vmap(func.jacrev(torch.sin))(torch.randn(3, 2))]
    expect([found, any(leaf.requires_grad for leaf in torch.utils._pytree.tree_leaves(found))])
    expect(func.grad(torch.dot, argnums=-1)(a, a + 1))
    expect.raises(lambda: func.grad(torch.dot, argnums=(1, -1))(a, a))


def test_an_ensemble_trains_through_its_derivatives(expect):
    models, x = [torch.nn.Linear(2, 1) for _ in range(2)], torch.randn(2)
    weights, _ = torch.func.stack_module_state(models)
    slope = torch.func.jacrev(lambda x, weights: torch.func.functional_call(models[0], weights, x).sin())
    torch.vmap(slope, (None, 0))(x, weights).sum().backward()
    expect({name: weight.grad for name, weight in weights.items()})
