import copy

import pytest

import torch

aten = torch.ops.aten


def test_overloads_compute_and_record(device, expect):
    x = torch.randn(2, 3).to(device).requires_grad_()
    results = [
        aten.add.Tensor(x, x, alpha=2),
        aten.add.Scalar(x, 2, 3),
        aten.sum.dim_IntList(x, [0], True),
        aten.slice.Tensor(x, 1, 1),
        aten._to_copy.default(x, dtype=torch.float16),
        aten._softmax(x, 1, False),
        aten.mm(x, aten.t(x)),
        aten.silu.default(x),
        aten.index.Tensor(x, [None, torch.tensor([2, 0], device=device)]),
        aten.view(x, [-1]),
        aten.native_layer_norm(x, [3], None, None, 1e-5)[0],
    ]
    expect([results, torch.autograd.grad(sum(each.square().sum() for each in results), x)], rtol=1e-3, atol=1e-3)


def test_overloads_describe_themselves(expect):
    op = aten.add_.Tensor
    expect([str(op), repr(op), op.__name__, op.name(), op.namespace, str(op._schema), str(op.overloadpacket)])
    expect([op._schema.is_mutable, aten.t.default.is_view, torch.Tag.pointwise in op.tags, copy.deepcopy(op) is op])
    expect([(each.name, each.kwarg_only, each.default_value) for each in op._schema.arguments])
    expect([hasattr(aten, "no_such_op"), hasattr(aten.add, "no_such_overload")])
    expect.raises(lambda: aten.mm(torch.ones(2)))


def test_an_operator_that_is_missing_can_be_listed_but_not_called():
    for op in (aten.mkldnn_convolution, aten.mkldnn_convolution.default):
        with pytest.raises(NotImplementedError, match=r"does not have the operator torch\.ops\.aten\.mkldnn"):
            op(torch.ones(1))


def test_every_name_that_a_primitive_claims_has_a_schema():
    from torchless.core.dispatch import operators

    for name in operators.implementations:
        served = [each for each in operators.aten_overloads(name) if operators.ABSENT not in each.labels]
        assert served or not operators.find(f"aten::{name.partition('.')[0]}"), f"run `make record` for {name}"
