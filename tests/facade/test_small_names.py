"""Switches, base classes and helpers that applications call on the way."""

import gc
import subprocess
import sys

import pytest

import torch
from torch import nn
from torch.nn.attention.flex_attention import and_masks, create_mask, noop_mask, or_masks
from torch.utils import _pytree as pytree


@pytest.mark.parametrize("zeroing", [True, False], ids=["to_none", "in_place"])
def test_sparse_adam_steps_the_rows_that_were_looked_up(device, expect, zeroing):
    table, bags = nn.Embedding(6, 2, padding_idx=5, sparse=True), nn.EmbeddingBag(6, 2, sparse=True)
    model = nn.ModuleList([table, bags]).to(device)
    optimizer = torch.optim.SparseAdam(model.parameters(), lr=0.1, maximize=zeroing)
    # Row 1 comes back with a gradient of zero, and moves. Row 2 does not come back, and stays.
    for rows, weights in (([1, 2, 2, 5], [1.0, 2, 3, 4]), ([1, 3], [0.0, 1]), ([0, 3], [1.0, -2])):
        model.zero_grad(zeroing)
        rows, weights = torch.tensor(rows, device=device), torch.tensor(weights, device=device)
        (table(rows) * weights[:, None]).sum().backward()
        (table(rows[-1:] - 1).square() + bags(rows[None])).sum().backward()
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    expect([table.weight, bags.weight, optimizer.state[table.weight]])


def test_sparse_adam_takes_only_sparse_gradients(expect):
    weight = nn.Parameter(torch.ones(3))
    optimizer = torch.optim.SparseAdam([weight])
    weight.grad = torch.sparse_coo_tensor([[2, 0, 2]], [1.0, -2.0, 3.0], (3,))
    optimizer.step()
    expect(weight.detach().clone())
    optimizer.zero_grad()
    weight.sum().backward()
    expect.raises(optimizer.step)
    expect.raises(lambda: torch.optim.SparseAdam([weight], lr=0))


def test_layers_and_switches_have_their_private_bases(expect):
    from torch.utils._contextlib import _DecoratorContextManager

    bases = [getattr(nn.modules.padding, f"_{kind}PadNd") for kind in ("Reflection", "Replication", "Circular")]
    layers = [nn.ReflectionPad2d(1), nn.ReplicationPad1d(1), nn.CircularPad3d(1), nn.ZeroPad2d(1)]
    expect([[isinstance(layer, base) for base in bases] for layer in layers])
    expect(isinstance(torch.no_grad(), _DecoratorContextManager))
    expect(issubclass(torch.autograd.function.InplaceFunction, torch.autograd.Function))


def test_masks_combine(expect):
    def causal(b, h, q, k):
        return q >= k

    def near(b, h, q, k):
        return (q - k).abs() < 2

    mods = [and_masks(causal, near), or_masks(causal, near), and_masks(), noop_mask]
    mods.append(lambda score, b, h, q, k: score.where(q > k, -torch.inf))
    expect([create_mask(mod, 1, None, 4, 3, "cpu").tolist() for mod in mods])


def test_without_the_fast_path_padded_positions_keep_their_values(expect):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad():
            expect(encoder(torch.randn(1, 3, 4), src_key_padding_mask=torch.tensor([[False, False, True]])))
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


def test_switches_keep_their_values(expect):
    with torch.backends.nnpack.flags(False):
        expect(torch.backends.nnpack.set_flags(True))
    with torch._dynamo.config.patch(specialize_int=True):
        expect(torch._dynamo.config.specialize_int)
    expect([torch._dynamo.config.specialize_int, torch._disable_dynamo(lambda x: -x)(2), torch._utils.is_compiling()])


def test_the_tracers_decorators_keep_results(expect):
    double = torch._dynamo.optimize("eager")(torch._dynamo.dont_skip_tracing(lambda x: 2 * x))
    expect([double(torch.ones(2)), torch._dynamo.nonstrict_trace(lambda x: -x)(torch.ones(2))])


def test_walks_over_trees(expect):
    tree, seen = {"a": [1, 2.5], "b": ("c", 4)}, []
    expect(pytree.tree_map_only_(int, seen.append, tree) is tree)
    expect([seen, list(pytree.tree_iter(tree)), pytree.arg_tree_leaves([1], b=(2,)), pytree.map_only(int)(str)(2.5)])
    expect([pytree.tree_all(bool, tree), pytree.tree_any(callable, tree)])
    expect([check(int, lambda n: n > 2, tree) for check in (pytree.tree_all_only, pytree.tree_any_only)])


def test_a_weak_table_of_tensors(expect):
    from torch.utils.weak import WeakTensorKeyDictionary

    table, first, second = WeakTensorKeyDictionary(), torch.ones(2), torch.ones(2)
    table[first], table[second] = 1, 2
    del second
    gc.collect()
    expect([len(table), table[first], torch.ones(2) in table, next(iter(table)) is first])


def test_distributions_have_docstrings(expect):
    expect([bool(kind.__doc__) for kind in (torch.distributions.Chi2, torch.distributions.Normal)])


def test_a_storage_from_bytes(expect):
    expect(torch.ByteTensor(torch.ByteStorage.from_buffer(b"abc")))
    expect(torch.ShortStorage.from_buffer(b"abcdef", "little", 1, 2).tolist())
    expect.raises(lambda: torch.ShortStorage.from_buffer(b"abc", "little"))


def test_the_standard_modules_that_pytorch_imports_are_there():
    program = (
        "import urllib, torch, unittest, importlib; unittest.mock.patch, urllib.request.Request, importlib.metadata"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
