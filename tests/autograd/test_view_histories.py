"""Views that pass no gradient to their base, and tensors whose `.data` changes between forward and backward."""

import pytest

import torch
from torch.utils.checkpoint import checkpoint


def weight():
    return torch.tensor([[1.0, 2.0], [3.0, 4.0]], requires_grad=True)


@pytest.mark.parametrize("of_leaf", [True, False])
def test_view_made_under_no_grad(of_leaf, expect):
    leaf = weight()
    base = leaf if of_leaf else leaf * 2
    with torch.no_grad():
        view = base[0]
    expect([view, view.is_leaf, view._base is base, view[:1], view * 2])
    view.register_hook(lambda gradient: gradient)
    (view[0] * base + checkpoint(torch.mul, view, base, use_reentrant=False)).sum().backward()
    expect([leaf.grad, view.grad])
    expect.raises(lambda: view.mul_(3))
    expect.raises(lambda: view[:1].zero_())


@pytest.mark.parametrize("written", [True, False])
def test_view_made_before_its_base_required_a_gradient(written, expect):
    base = weight().detach()
    view = base[0]
    base.requires_grad_()
    if written:
        with torch.no_grad():
            base.mul_(2)
    expect([view, view.is_leaf])
    (view * base).sum().backward()
    expect(base.grad)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(factor)
        return x * factor

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0], None


USES = {
    "mul": torch.mul,
    "mm": torch.mm,
    "linear": torch.nn.functional.linear,  # saves a view, which keeps the old values
    "convolution": lambda x, w: torch.nn.functional.conv1d(x, w),
    "function": Product.apply,
}


@pytest.mark.parametrize("name", USES)
def test_backward_reads_data_that_was_set_after_forward(name, expect):
    x, w = weight(), torch.nn.Parameter(torch.randn((2, 2, 1) if name == "convolution" else (2, 2)))
    full = w.data
    w.data = full.sign()
    loss = USES[name](x, w).sum()
    w.data = full
    loss.backward()
    expect(x.grad)


def test_set_after_forward_is_refused(expect):
    factor = torch.ones(2)
    loss = (weight() * factor).sum()
    factor.set_(torch.zeros(2))
    expect.raises(loss.backward)
