import pickle
import subprocess
import sys

import torch
from torch.overrides import TorchFunctionMode


class Tagged(torch.Tensor):
    pass


class Logged(torch.Tensor):
    calls = []

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        cls.calls.append(func)
        return super().__torch_function__(func, types, args, kwargs)


def test_results_keep_the_subclass(expect):
    x = torch.ones(2, 2).as_subclass(Tagged)
    results = [x + 1, torch.ones(2) * x, x[0], x.T, x.data, torch.cat([x, x]), x.max(0).values, *x.unbind()]
    results += [pickle.loads(pickle.dumps(x)), Tagged([1, 2]), torch.nn.Parameter(x)]
    expect([repr(result) for result in results])
    expect([type(torch.nn.Parameter(torch.ones(1)) + 1).__name__, type(x.as_subclass(torch.Tensor)).__name__])


def test_a_subclass_sees_only_the_outer_call(expect):
    x = Logged([[1, 2]])
    Logged.calls.clear()
    torch.nn.functional.linear(x, torch.ones(3, 2))
    expect([call is torch.nn.functional.linear for call in Logged.calls])
    expect.raises(lambda: torch.add(x, Tagged([1])))


def test_operators_arrive_as_their_methods(expect):
    x = Logged([[1, 2], [3, 4]])
    Logged.calls.clear()
    x += -(2 * x / 3 < x @ x).float()
    expect([call is getattr(torch.Tensor, call.__name__) and call.__name__ for call in Logged.calls])


def test_gradients_pass_through_a_subclass(expect):
    leaf = torch.ones(2, requires_grad=True)
    (leaf.as_subclass(Tagged) * 3).sum().backward()
    expect(leaf.grad)


def test_modes_see_ops_from_the_inside_out(expect):
    seen = []

    class Watching(TorchFunctionMode):
        def __init__(self, label):
            self.label = label

        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append((self.label, func.__name__))
            return func(*args, **(kwargs or {}))

    with Watching("outer"), Watching("inner"):
        torch.eye(2).sum()
    torch.ones(1)
    expect(seen)


def test_overriding_starts_only_when_it_is_needed():
    program = """
import torchless; torchless.activate()
import torch
from torchless.core.forms import registry

class Duck:
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return func.__name__

torch.nn.Parameter(torch.empty(2)).t()
print(registry.fallback_interceptor, torch.cat([torch.empty(1), Duck()]), torch.sin(Duck()))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["None", "cat", "sin"]
