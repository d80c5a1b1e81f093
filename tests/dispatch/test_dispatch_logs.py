"""A `TorchDispatchMode` sees the ops that it sees under PyTorch. docs/dispatch.md lists where it does not."""

import pytest

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode


class Log(TorchDispatchMode):
    def __init__(self):
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append(f"{func}{[list(arg.shape) for arg in args if isinstance(arg, torch.Tensor)]}")
        return func(*args, **kwargs)


class Fresh(torch.autograd.Function):
    """Starts backward with a gradient that nobody else holds, and out of the log's sight."""

    @staticmethod
    def forward(ctx, result):
        ctx.gradients = [torch.ones(result.shape, dtype=result.dtype, device=result.device)]
        return result.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.gradients.pop()


def attend(**options):
    return lambda *operands: F.scaled_dot_product_attention(*operands, **options)


MODULES = {
    "linear": (lambda: nn.Linear(4, 3), (2, 4)),
    "linear_vector": (lambda: nn.Linear(4, 3), (4,)),
    "linear_batch": (lambda: nn.Linear(4, 3), (5, 2, 4)),
    "linear_without_bias": (lambda: nn.Linear(4, 3, bias=False), (5, 2, 4)),
    "conv": (lambda: nn.Conv2d(2, 3, 3, padding=1), (1, 2, 5, 5)),
    "conv_grouped": (lambda: nn.Conv2d(2, 4, 3, 2, groups=2, bias=False), (1, 2, 5, 5)),
    "conv_unbatched": (lambda: nn.Conv2d(2, 3, 3, padding="same"), (2, 5, 5)),
    "conv_transposed": (lambda: nn.ConvTranspose2d(2, 4, 3, 2, output_padding=1), (1, 2, 5, 5)),
    "layer_norm": (lambda: nn.LayerNorm(4), (2, 3, 4)),
    "layer_norm_plain": (lambda: nn.LayerNorm(4, elementwise_affine=False), (2, 4)),
}
ATTENTION = {
    "plain": (attend(), 2),
    "causal": (attend(is_causal=True, scale=0.3), 2),
    "masked": (attend(attn_mask=torch.ones(3, 3, dtype=torch.bool).tril()), 2),
    "grouped": (attend(enable_gqa=True), 4),
}
FUNCTIONS = {
    "to": lambda x: x.to(torch.float16),
    "to_device": lambda x: x.to(x.device, torch.float16),
    "type_as": lambda x: x.type_as(torch.empty(1, dtype=torch.float16, device=x.device)),
    "clone": lambda x: x.clone(),
    "contiguous": lambda x: x.transpose(0, 1).contiguous(),
    "copy_": lambda x: torch.zeros(2, 3, 4, device=x.device).copy_(x),
    "view": lambda x: x.view(6, -1),
    "reshape_that_copies": lambda x: x.transpose(0, 1).reshape(-1),
    "flatten": lambda x: x.flatten(1),
    "unflatten": lambda x: x.unflatten(2, (2, 2)),
    "permute": lambda x: x.permute(2, 0, 1),
    "movedim": lambda x: x.movedim(0, 2),
    "t": lambda x: x[0].t(),
    "T": lambda x: x[0].T,
    "expand": lambda x: x[:1].expand(5, 2, -1, -1),
    "unsqueeze": lambda x: x.unsqueeze(-1),
    "squeeze": lambda x: x[:1].squeeze().squeeze(0).squeeze((0, 1)),
    "slices": lambda x: x[:, 1:, ::2],
    "selects": lambda x: x[None, 1, ..., -1],
    "whole_slice": lambda x: x[:],
    "ellipsis": lambda x: x[...],
    "narrow": lambda x: x.narrow(1, 1, 2),
    "split": lambda x: x.split([1, 3], -1)[0],
    "chunk": lambda x: x.chunk(2, -1)[1],
    "unbind": lambda x: x.unbind(1)[0],
    "unfold": lambda x: x.unfold(2, 2, 1),
    "diagonal": lambda x: x.diagonal(0, 1, 2),
    "as_strided": lambda x: x.as_strided((2, 2), (1, 2), 1),
    "cat": lambda x: torch.cat([x, x], 1),
    "stack": lambda x: torch.stack([x, x]),
    "matmul": lambda x: x[None] @ x.mT,
    "softmax": lambda x: x.softmax(-1),
    "product": lambda x: x * x / 2,
    "gather": lambda x: x.gather(2, torch.zeros(2, 3, 1, dtype=torch.long, device=x.device)),
}


def check(expect, function, *inputs, leaves=()):
    with Log() as forward:
        result = function(*inputs)
    root, seed = Fresh.apply(result), torch.ones(result.shape, dtype=result.dtype, device=result.device)
    with Log() as backward:
        root.backward(seed)
    expect([forward.calls, backward.calls])
    expect([result, [leaf.grad for leaf in (*inputs, *leaves) if leaf.requires_grad]], rtol=1e-3, atol=1e-5)


def leaf(device, *shape):
    return torch.randn(shape).to(device).requires_grad_()


@pytest.mark.parametrize("name", MODULES)
def test_modules(name, device, expect):
    make, shape = MODULES[name]
    module = make().to(device)
    check(expect, module, leaf(device, *shape), leaves=module.parameters())


def test_embedding(device, expect):
    module = nn.Embedding(5, 3, padding_idx=1).to(device)
    check(expect, module, torch.tensor([[1, 2, 2]], device=device), leaves=module.parameters())


@pytest.mark.parametrize("name", ATTENTION)
def test_attention(name, expect):
    function, heads = ATTENTION[name]
    check(expect, function, leaf("cpu", 1, heads, 3, 4), leaf("cpu", 1, 2, 3, 4), leaf("cpu", 1, 2, 3, 4))


@pytest.mark.parametrize("shape", [(1, 2, 3, 4), (2, 3, 4)])
def test_attention_keeps_its_values_under_a_mode(shape, device, expect):
    operands = [leaf(device, *shape) for _ in range(3)]
    with Log():
        result = F.scaled_dot_product_attention(*operands, is_causal=True)
        expect([result, torch.autograd.grad(result.square().sum(), operands)], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_views_and_copies(name, device, expect):
    check(expect, FUNCTIONS[name], leaf(device, 2, 3, 4))


def test_an_op_without_a_derivative_shows_as_one(device, expect):
    x = torch.randn(2, 3).to(device)
    with Log() as log:
        x += 1
        results = [x.var(1), x.sort().values, (1 - x).tril(), F.silu(x), x.mul_(2), torch.zeros_like(x), x[0, 0].item()]
    expect([log.calls, results])


def test_modes_nest_and_do_not_see_their_own_work(expect):
    class Doubling(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs) * 2

    x = torch.arange(3.0)
    with Log() as outer, Doubling(), Log() as inner:
        result = x + 1
    expect([result, outer.calls, inner.calls])
