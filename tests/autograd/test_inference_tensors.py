"""Tensors that inference mode made, and version counters."""

import pytest

import torch


def state(tensor):
    try:
        version = tensor._version
    except RuntimeError:
        version = None
    return tensor.is_inference(), version, tensor._base is not None


def inference_tensor(device="cpu"):
    with torch.inference_mode():
        return torch.arange(4.0, device=device).view(2, 2) + 1


def test_which_tensors_have_a_counter(device, expect):
    made, ordinary = inference_tensor(device), torch.ones(2, 2, device=device)
    with torch.inference_mode():
        inside = [made.detach(), made[0], torch.nn.Parameter(made), ordinary[0].add_(1), ordinary.detach()]
    outside = [made, made.t(), made.unbind()[0], made + 1, made.detach(), made.data, torch.nn.Parameter(made, False)]
    expect([state(tensor) for tensor in inside + outside])


CHANGES = {
    "add": lambda x: x.add_(1),
    "index_put": lambda x: x.index_put_((torch.tensor([0]),), torch.tensor(7.0)),
    "index_add": lambda x: x.index_add_(0, torch.tensor([0]), torch.ones(1, 2)),
    "out": lambda x: torch.neg(torch.ones(2, 2), out=x),
    "transpose": lambda x: x.t_(),
    "resize": lambda x: x.resize_(3),
    "set": lambda x: x.set_(torch.ones(2)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_only_a_tensor_with_a_counter_may_change_outside(name, expect):
    expect.raises(lambda: CHANGES[name](inference_tensor()))
    detached = inference_tensor().detach()
    CHANGES[name](detached)
    expect([detached, detached._version])


def test_module_that_was_converted_inside_can_be_loaded_outside(expect):
    layer, other = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    with torch.inference_mode():
        layer.double()
    before = layer.weight._version
    layer.load_state_dict(other.state_dict())
    expect([layer.weight.detach(), layer.weight._version - before])


def test_backward_saves_no_inference_tensor(expect):
    made, weight = inference_tensor(), torch.ones(2, 2, requires_grad=True)
    expect(made + weight)
    expect.raises(lambda: made * weight)
    expect.raises(lambda: made.detach() @ weight)
    expect.raises(made.requires_grad_)


TRANSFORMS = {
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
    "vjp": lambda f, x: torch.func.vjp(f, x)[1](x)[0],
    "jacrev": lambda f, x: torch.func.jacrev(f)(x),
    "hessian": lambda f, x: torch.func.hessian(lambda x: f(x).sum())(x),
    "jvp": lambda f, x: torch.func.jvp(lambda x: f(x).cumprod(0), (x,), (x,))[1],
}


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_differentiate_inference_tensors(name, inside, expect):
    made = inference_tensor()
    with torch.inference_mode(inside):
        expect(TRANSFORMS[name](lambda x: x * x * made, made), strides=False)


def test_counter_goes_on_when_data_is_set(expect):
    x = torch.ones(2).add_(1).add_(1)
    x.data = torch.zeros(2)
    versions = [x._version, x.add_(1)._version, x[0]._version]
    torch.autograd.graph.increment_version([x, inference_tensor()])
    expect([*versions, x._version])
