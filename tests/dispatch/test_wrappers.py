import copy
import io

import pytest

import torch
from torch import nn
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only


class Wrapper(torch.Tensor):
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=inner.dtype, device=inner.device
        )

    def __init__(self, inner):
        self.inner = inner

    def __repr__(self):
        return f"Wrapper({self.inner})"

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, size, stride):
        return Wrapper(inner["inner"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        plain_args, plain_kwargs = tree_map_only(cls, lambda each: each.inner, (args, kwargs or {}))
        result = tree_map_only(torch.Tensor, cls, func(*plain_args, **plain_kwargs))
        return return_and_correct_aliasing(func, args, kwargs, result)


def described(tensor):
    return type(tensor).__name__, tensor.shape, tensor.requires_grad, tensor.inner


def test_a_network_of_wrappers_trains(device, expect):
    network = nn.Sequential(nn.Conv1d(2, 3, 2), nn.GELU(), nn.LayerNorm(3), nn.Linear(3, 2)).to(device)
    for module in network:
        for name, parameter in list(module.named_parameters()):
            setattr(module, name, nn.Parameter(Wrapper(parameter.detach())))
    optimizer = torch.optim.SGD(network.parameters(), 0.1, momentum=0.9)
    for _ in range(2):
        optimizer.zero_grad()
        network(Wrapper(torch.randn(5, 2, 4).to(device))).square().mean().backward()
        optimizer.step()
    expect([described(each) for each in network.parameters()], rtol=1e-4, atol=1e-5)
    expect([type(each.grad).__name__ for each in network.parameters()])


def test_writes_reach_the_wrapper_and_count(device, expect):
    x = Wrapper(torch.arange(6.0, device=device).view(2, 3))
    row = x[1]
    expect([row.mul_(2) is row, x._version, described(x), row._base is x, x.unsqueeze_(0).shape, x.inner.shape])
    weight = torch.ones(3, device=device, requires_grad=True)
    product = weight * row
    x.zero_()
    expect.raises(product.sum().backward)


def test_a_module_converts_copies_and_saves_its_wrappers(device, expect):
    layer = nn.Linear(3, 2)
    layer.weight = weight = nn.Parameter(Wrapper(layer.weight.detach()))
    layer.to(device).half()
    expect([layer.weight is weight, isinstance(weight, nn.Parameter), weight.device == weight.inner.device])
    twin, stream = copy.deepcopy(layer), io.BytesIO()
    torch.save(layer.state_dict(), stream)
    with torch.no_grad():
        weight.zero_()
    with torch.serialization.safe_globals([Wrapper]):
        loaded = torch.load(io.BytesIO(stream.getvalue()), map_location="cpu")
    expect([described(twin.weight), described(weight), loaded["weight"].inner.to(device), loaded["weight"].device])
    expect.raises(lambda: torch.load(io.BytesIO(stream.getvalue())))


def test_a_subclass_with_its_own_memory_hands_ops_on(expect):
    seen = []

    class Noting(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return super().__torch_dispatch__(func, types, args, kwargs)

    result = torch.Tensor._make_subclass(Noting, torch.arange(3.0)).exp()
    expect([result, type(result).__name__, seen])


def test_an_op_that_no_class_handles_is_an_error(expect):
    class Declining(Wrapper):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            return NotImplemented

    expect.raises(lambda: Declining(torch.ones(2)).sin())


def test_no_kernel_reads_a_wrapper():
    with pytest.raises(RuntimeError, match="no memory of its own"):
        Wrapper(torch.ones(2)).numpy()
