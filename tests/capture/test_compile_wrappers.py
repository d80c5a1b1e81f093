"""What `torch.compile` returns, and custom operators."""

import copy
import pickle

import pytest

import torch
from torch import nn


def test_a_compiled_module_stands_for_the_original(expect):
    original = nn.Sequential(nn.Linear(3, 2), nn.Dropout())
    compiled = torch.compile(original, backend="eager")
    compiled.note = "set on the wrapper"
    compiled.eval()
    assert isinstance(compiled, torch._dynamo.eval_frame.OptimizedModule) and compiled._orig_mod is original
    expect([list(compiled.state_dict()), original.note, original.training, compiled.training, len(compiled)])
    expect(compiled(torch.ones(3)))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_of_a_compiled_module_runs_its_own_weights(duplicate):
    compiled = torch.compile(nn.Linear(2, 1))
    twin = duplicate(compiled)
    nn.init.zeros_(twin.weight)
    assert twin(torch.ones(2)).item() == compiled.bias.item() != compiled(torch.ones(2)).item()


def test_bad_arguments(expect):
    expect.raises(lambda: torch.compile(nn.Identity(), mode="fastest"))
    expect.raises(lambda: torch.compile(nn.Identity(), mode="default", options={}))


def test_a_custom_operator_has_its_own_gradient_and_meta_form(expect):
    @torch.library.custom_op("wrappers::scale", mutates_args=())
    def scale(x: torch.Tensor, factor: float = 3.0) -> torch.Tensor:
        return torch.from_numpy(x.numpy(force=True) * factor)

    def remember(ctx, inputs, output):
        ctx.factor = inputs[1]

    x = torch.arange(3.0, requires_grad=True)
    expect.raises(lambda: scale(x).sum().backward())
    torch.library.register_fake("wrappers::scale", lambda x, factor=3.0: torch.empty_like(x))
    scale.register_autograd(lambda ctx, gradient: (gradient * ctx.factor, None), setup_context=remember)
    result = torch.ops.wrappers.scale(x)
    result.sum().backward()
    expect([result, x.grad, scale(x.to("meta")).shape, hasattr(torch.ops.wrappers, "absent")])
