"""Small things that everyday programs rely on. Each expression is also its test's name."""

import numpy as np
import pytest

import torch
import torch.nn.functional as F

IDIOMS = [
    "np.ones(4, np.float32) / x",
    "torch.tensor(np.ones((2, 3, 4)).transpose(2, 0, 1)).stride()",
    "x.t().reshape(-1)._base",
    "torch.rand_like(x.t()), torch.randn_like(x.t()), torch.randint_like(x, 5)",
    "x.clone().apply_(abs), x.clone().map_(x[0], max)",
    "torch.fill(x, 2), torch.zero_(x.clone()), x.resize(4, 3), x.to_dense()",
    "x.hsplit(sections=2), F.one_hot(input=x[1].long()), torch.linalg.vector_norm(input=x)",
    "torch._foreach_addcmul([x, x], [x, -x], [x, x], [2, 3]), torch._foreach_maximum([x], [-x])",
    "torch._foreach_norm([x, x[0]], ord=1), torch._foreach_sign_([x]), torch._foreach_pow(2, [x])",
    "torch.native_group_norm(x, None, None, 3, 4, 1, 2, 0.5)",
    "torch.nn.grad.conv1d_weight(x[None], (1, 3, 1), x[None, :1])",
    "torch.nn.grad.conv1d_input((1, 3, 7), x[None], x[None, :1])",
]
MISTAKES = ["torch.sum([1, 2])", "torch.mean(np.ones(2))", "x.index_select(0, [0])", "torch.fmod(2, x)"]


def evaluate(expression):
    return eval(expression, {"torch": torch, "F": F, "np": np, "x": torch.arange(12.0).view(3, 4) - 4})


@pytest.mark.parametrize("expression", IDIOMS)
def test_idiom(expression, expect):
    expect(evaluate(expression))


@pytest.mark.parametrize("expression", MISTAKES)
def test_mistake(expression, expect):
    expect.raises(lambda: evaluate(expression))
