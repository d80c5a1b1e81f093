"""Sparse COO tensors, and nested ones."""

import copy
import io

import pytest

import torch
from torch import nn


def thinned(*shape):
    return torch.randn(shape).relu()


def parts(sparse):
    sparse = sparse.coalesce()
    return [str(sparse.layout), list(sparse.shape), sparse.indices(), sparse.values()]


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def test_building_and_coalescing(device, expect):
    made = torch.sparse_coo_tensor([[1, 0, 1], [2, 0, 2]], [1.0, 2, 3], device=device)
    expect(
        [made.is_sparse, made.is_coalesced(), made._nnz(), made._indices(), made.to_dense(), parts(made)], strides=False
    )
    expect([parts(thinned(2, 3, 2).to(device).to_sparse(2)), parts(torch.zeros(2, device=device).to_sparse())])
    expect([repr(made.cpu()), repr(made.cpu().double().coalesce()), repr(torch.zeros(2).to_sparse())])
    expect.raises(made.indices)
    expect.raises(made.to_dense().coalesce)
    expect.raises(lambda: torch.sparse_coo_tensor([[3]], [1.0], (3,), check_invariants=True))


OPS = {
    "sum": lambda a, b: [
        (a - b).abs().sum(dim=-1),
        torch.sparse.sum(a * a, dim=0),
        a.sum(),
        torch.sparse.sum(a, [0, 1]),
    ],
    "scale": lambda a, b: [a * b, 2 * a / 4, a * b.to_dense()[0], a**2, -a, b.to_dense().add_(a, alpha=2)],
    "products": lambda a, b: [torch.mm(a, b.t()), a @ b.to_dense().T, a.to_dense() @ b.t(), a @ b.to_dense()[0]],
    "rows": lambda a, b: [torch.stack([*a, b[-1]]), torch.cat([a, b], 1), a[1, 2], a.transpose(0, 1).unsqueeze(1)],
    "select": lambda a, b: [a.index_select(1, torch.tensor([3, 0, 3], device=a.device)), a[:, 1]],
}


@pytest.mark.parametrize("name", OPS)
def test_ops(name, device, expect):
    results = OPS[name](thinned(3, 4).to(device).to_sparse(), thinned(3, 4).to(device).to_sparse())
    expect([[result.is_sparse, result.to_dense()] for result in results], strides=False)


def test_gradients_reach_the_values(device, expect):
    values, x = (torch.randn(shape).to(device).requires_grad_() for shape in ([3], [3, 2]))
    delta = torch.sparse_coo_tensor(torch.tensor([[0, 1, 0], [2, 1, 0]], device=device), values, (2, 3))
    weight = torch.ones(2, 3, device=device)
    weight += delta
    (torch.sparse.mm(delta.coalesce(), x) * (weight @ x)).sum().backward()
    expect([values.grad, x.grad])


def test_a_sparse_buffer_is_moved_copied_and_saved(device, expect):
    (model := nn.Linear(1, 1)).register_buffer("mask", thinned(2, 3).to_sparse())
    (other := copy.deepcopy(model).to(device, torch.half)).load_state_dict(reloaded(model.state_dict()))
    expect([other.mask.device.type == device, parts(other.mask), reloaded(model.mask).is_coalesced()])


def test_compressed_rows(expect):
    rows = reloaded(thinned(3, 4).to_sparse().to_sparse_csr())
    expect([rows.is_sparse, rows.crow_indices(), rows.col_indices(), rows.values(), rows @ torch.ones(4, 1)])


def test_the_cost_follows_the_entries_and_other_ops_are_refused():
    huge = torch.sparse_coo_tensor([[5, 10**9], [10**9, 7]], [2.0, 3.0])
    assert (huge * huge + huge).t().coalesce().values().tolist() == [12, 6]
    with pytest.raises(NotImplementedError, match=r"cos is not supported for a sparse tensor"):
        huge.cos()


@pytest.mark.parametrize("layout", ["strided", "jagged"])
def test_nested_tensors_are_padded_and_unbound(layout, device, expect):
    members = [torch.randn(length, 2).to(device).requires_grad_() for length in (1, 3)]
    nested = torch.nested.as_nested_tensor(members, layout=getattr(torch, layout))
    padded = torch.nested.to_padded_tensor(nested, -1.0)
    padded.square().sum().backward()
    expect([nested.is_nested, nested.dim(), nested.size(0), nested.size(2), padded, members[0].grad])
    expect([nested.double().unbind(), nested[1], nested.to_padded_tensor(0.0, (2, 4, 2))])
    expect.raises(lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(1, 1)], layout=getattr(torch, layout)))


def test_a_nested_tensor_is_saved(expect):
    nested = torch.nested.nested_tensor([torch.randn(2, 1), torch.randn(1, 3)])
    expect([reloaded(nested).unbind(), repr(nested)])
    expect.raises(lambda: nested.size(1))
