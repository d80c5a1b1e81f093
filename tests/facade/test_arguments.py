"""Arguments that look as if they only tuned PyTorch, and change a result or an error there."""

import pytest

import torch
from torch.autograd.functional import hessian, jacobian


class Disagreeing(torch.autograd.Function):
    forward = staticmethod(lambda x: x.clone())
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)
    jvp = staticmethod(lambda ctx, tangent: 3 * tangent)


def test_a_jacobians_strategy(expect):
    x, y, forward = torch.ones(2), torch.full((1, 2), 2.0), {"strategy": "forward-mode", "vectorize": True}
    expect(jacobian(Disagreeing.apply, x, **forward), strides=False)
    expect(jacobian(lambda a, b: (a * b, a.sum()), (x, y), **forward), strides=False)
    expect.raises(lambda: jacobian(torch.sin, x, strategy="forward"))
    expect.raises(lambda: jacobian(torch.sin, x, strategy="forward-mode"))
    expect.raises(lambda: jacobian(torch.sin, x, create_graph=True, **forward))
    expect.raises(lambda: jacobian(torch.sin, x, strict=True, vectorize=True))
    expect.raises(lambda: hessian(torch.prod, x, outer_jacobian_strategy="forward"))


@pytest.mark.filterwarnings("ignore:Anomaly")
def test_switches_can_be_read_back(expect):
    with torch.autocast("cpu", cache_enabled=False), torch.autocast("cpu"), torch.autograd.detect_anomaly(False):
        expect([torch.is_autocast_cache_enabled(), torch.is_anomaly_enabled()])
    expect([torch.is_autocast_cache_enabled(), torch.is_anomaly_enabled()])


def test_an_optimizer_is_not_both_fused_and_foreach(expect):
    for kind in (torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad):
        expect.raises(lambda kind=kind: kind([torch.ones(1)], fused=True, foreach=True))


def test_an_unmasked_sparse_gradient_is_refused():
    with pytest.raises(NotImplementedError, match="masked_grad"):
        torch.eye(2).to_sparse().requires_grad_().to_dense(masked_grad=False)
