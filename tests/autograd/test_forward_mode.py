import pytest

import torch
import torch.nn.functional as F
import torchless
from torch import func, nn
from torch.autograd import forward_ad


def written(x):
    result = torch.zeros(3, 4, device=x.device)
    earlier_view = result[1]
    result[:, :2] = x[:, 2:] * 2
    result[0].add_(x[1]).mul_(x[0])
    return result.t() * earlier_view[:3]


def transposed_in_place(x):
    return (x * 2).t_().unsqueeze_(0).sin_()


def without_gradients(x):
    with torch.no_grad():
        return x.sin() * x + x.detach()


FUNCTIONS = {
    "no_grad": without_gradients,
    "writes": written,
    "restriding": transposed_in_place,
    "views": lambda x: x.expand(2, 3, 4).transpose(0, 2).reshape(-1)[1::3].unfold(0, 2, 1),
    "joining": lambda x: torch.cat([*x.chunk(2, 1), torch.ones_like(x), torch.stack(x.unbind(1)).T], 1),
    "reductions": lambda x: x.amax(0) * x.prod(0) + x.cumprod(1).var(0) + x.logsumexp(0) * x.norm(),
    "indexing": lambda x: x[[2, 0]].index_add(1, torch.tensor([1, 1, 0, 2], device=x.device), x[1:]).sort().values,
    "attention": lambda x: F.scaled_dot_product_attention(x[None], x[None].cos(), x[None] * x, is_causal=True),
    "convolution": lambda x: F.max_pool1d(F.conv1d(x, x[:2, :3, None] * x[:, :2], x[0, :2], padding=1), 2),
    "norms": lambda x: F.group_norm(F.layer_norm(x, (4,), x[0], x[1]), 1) * F.rms_norm(x, (4,)),
    "solving": lambda x: torch.linalg.solve(x[:, :3] + 4 * torch.eye(3, device=x.device), x),
    "complex": lambda x: torch.fft.irfft(torch.fft.rfft(x).square() * torch.complex(x[:, :3], x[:, 1:])),
    "promotion": lambda x: x.half() * x[0, 0] + x,
}


def pair(device):
    return torch.randn(3, 4).to(device), torch.randn(3, 4).to(device)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_tangents_and_jacobians(name, device, expect):
    x, direction = pair(device)
    tolerance = 2e-3 if name == "promotion" else 1e-4
    expect(func.jvp(FUNCTIONS[name], (x,), (direction,)), rtol=tolerance, atol=tolerance)
    if name not in ("writes", "no_grad"):
        expect(func.jacfwd(FUNCTIONS[name])(x), rtol=tolerance, atol=tolerance)


def test_modes_compose_in_either_order(device, expect):
    network = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Softmax(-1), nn.Linear(5, 1)).to(device)
    x, direction = pair(device)

    def total(x):
        return network(x).exp().sum()

    def slope(x):
        return func.jvp(total, (x,), (direction,))[1]

    slope(x).backward()
    found = [func.jvp(func.grad(total), (x,), (direction,)), func.grad(slope)(x), func.jvp(slope, (x,), (x,))]
    expect([found, func.hessian(total)(x[0]), network[0].weight.grad], rtol=1e-4, atol=1e-4)


def test_second_derivatives_of_layer_norm_agree_in_either_order(expect):
    """PyTorch's own reverse over forward holds the statistics fixed, so its forward over reverse is the reference."""
    x, direction = pair("cpu")

    def total(x):
        return F.layer_norm(x, (4,)).exp().sum()

    expect(reference := func.jvp(func.grad(total), (x,), (direction,))[1], rtol=1e-4, atol=1e-4)
    if torchless.is_active():
        found = func.grad(lambda x: func.jvp(total, (x,), (direction,))[1])(x)
        torch.testing.assert_close(found, reference, rtol=1e-4, atol=1e-4)


def test_dual_tensors_last_as_long_as_their_level(expect):
    x, direction = pair("cpu")
    expect.raises(lambda: forward_ad.make_dual(x, direction))
    with forward_ad.dual_level():
        result = forward_ad.make_dual(x, direction).exp()
        primal, tangent = forward_ad.unpack_dual(result)
        expect([primal, tangent, forward_ad.unpack_dual(primal).tangent, forward_ad.unpack_dual(x).tangent])
        expect.raises(lambda: forward_ad.make_dual(x, direction[0]))
    expect(forward_ad.unpack_dual(result).tangent)


class Cube(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, factor):
        return x**3 * factor

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        x, factor = ctx.saved_tensors
        return gradient * x * x * factor * 7, gradient * x**3  # 7 and 5, to tell whose rule ran

    @staticmethod
    def jvp(ctx, tangent, _):
        x, factor = ctx.saved_tensors
        return tangent * x * x * factor * 5


def test_a_custom_function_keeps_its_own_rules_under_transforms(expect):
    (x, direction), factor = pair("cpu"), torch.randn(4, requires_grad=True)

    def cube(x):
        return Cube.apply(x, factor)

    expect([func.jvp(cube, (x,), (direction,)), func.jacfwd(cube)(x[0]), func.jacrev(cube)(x[0])])
    expect([func.vmap(func.grad(lambda x: cube(x).sum()))(x), func.jvp(func.vmap(cube), (x,), (direction,))])
    expect(torch.autograd.grad(func.vmap(func.vmap(cube))(x.requires_grad_()[None]).sum(), (x, factor)))


def test_a_custom_function_without_a_forward_rule_is_an_error(expect):
    class Doubling(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

    with forward_ad.dual_level():
        expect.raises(lambda: Doubling.apply(forward_ad.make_dual(*pair("cpu"))))
