"""flash_attn, xformers and sageattention. The real ones need a GPU, so these follow the formulas in their manuals."""

import importlib.metadata
import itertools
import math
from functools import partial

import flash_attn
import pytest
import sageattention
import xformers.ops
from flash_attn import bert_padding, flash_attn_interface
from flash_attn.layers import rotary
from xformers.ops import fmha

import torch
import torch.utils.flop_counter
from torchless import UnsupportedError
from torchless.extensions.attention import calls


@pytest.fixture
def drawn():
    """Few tests take a device, since each kernel takes PoCL seconds to compile."""
    torch.manual_seed(0)
    return lambda *shapes, device="cpu": [torch.randn(shape).to(device).requires_grad_() for shape in shapes]


def plain(q, k, v, window=(-1, -1), softcap=0.0, slopes=None, bias=0.0, shift=None):
    """Of one sequence, (length, heads, head_dim), on the CPU. Gives the result and the logsumexp."""
    q, k, v = (each.cpu().transpose(0, 1).repeat_interleave(q.shape[1] // each.shape[1], 0) for each in (q, k, v))
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    ahead = torch.arange(k.shape[1]) - torch.arange(q.shape[1])[:, None]
    ahead -= k.shape[1] - q.shape[1] if shift is None else shift
    scores = (softcap * (scores / softcap).tanh() if softcap else scores) + bias
    scores = scores if slopes is None else scores - slopes.cpu()[:, None, None] * ahead.abs()
    seen = ((ahead >= -window[0]) | (window[0] < 0)) & ((ahead <= window[1]) | (window[1] < 0))
    scores = scores.masked_fill(~seen, -1e30)
    return (scores.softmax(-1) * seen @ v).transpose(0, 1), scores.logsumexp(-1).masked_fill(~seen.any(-1), math.inf)


def batched(*operands, **options):
    return [torch.stack(each) for each in zip(*(plain(*sequence, **options) for sequence in zip(*operands)))]


def close(got, wanted, inputs=()):
    torch.testing.assert_close(got.cpu(), wanted.cpu(), rtol=1e-4, atol=1e-5)
    if inputs:
        for pair in zip(*(torch.autograd.grad(each.sin().sum(), inputs) for each in (got, wanted))):
            close(*pair)


def starts(*lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def test_the_packages_look_installed():
    for name, module in (("flash-attn", flash_attn), ("xformers", xformers)):
        assert importlib.metadata.version(name) == f"{module.__version__}+torchless"
    assert importlib.metadata.version("SageAttention").startswith("2.")
    assert "flash_attn" in importlib.metadata.packages_distributions()["flash_attn"]


@pytest.mark.parametrize(
    ("queries", "keys", "window"), [(21, 21, (-1, 0)), (21, 30, (-1, 0)), (30, 21, (-1, 0)), (21, 30, (3, 5))]
)
def test_masks_align_the_last_query_with_the_last_key(queries, keys, window, drawn):
    inputs = q, kv = drawn((2, queries, 4, 8), (2, keys, 2, 2, 8))
    options = {"causal": True} if window == (-1, 0) else {"window_size": window}
    out, lse, _ = flash_attn.flash_attn_kvpacked_func(q, kv, return_attn_probs=True, **options)
    wanted = batched(q, *kv.unbind(2), window=window)
    assert out.is_contiguous()
    close(lse, wanted[1])
    close(out, wanted[0], inputs)


def test_packed_sequences_with_alibi_and_a_soft_cap(drawn, device):
    lengths, (*inputs, slopes) = (
        ((17, 0, 3, 9, 2), (20, 4, 0, 5, 2)),
        drawn((31, 4, 8), (31, 2, 8), (31, 2, 8), (5, 4), device=device),
    )
    options = {"window_size": (6, 1), "softcap": 1.5, "alibi_slopes": (slopes := slopes.detach().abs())}
    out, lse, _ = flash_attn.flash_attn_varlen_func(
        *inputs, *(starts(*each).to(device) for each in lengths), 17, 20, return_attn_probs=True, **options
    )
    sequences = zip(*(x.split(lengths[at > 0]) for at, x in enumerate(inputs)), slopes)
    wanted = [plain(q, k, v, (6, 1), 1.5, own) for q, k, v, own in sequences]
    close(lse, torch.cat([each[1] for each in wanted], 1))
    close(out, torch.cat([each[0] for each in wanted]), inputs)


def _varlen(q, k, v, lengths, **options):
    return flash_attn.flash_attn_varlen_func(
        q, k, v, *(starts(*each).to(q.device) for each in lengths), 0, 0, **options
    )


def _block_diagonal(q, k, v, lengths):
    bias = fmha.BlockDiagonalMask.from_seqlens(*([*each, len(x) - sum(each)] for each, x in zip(lengths, (q, k))))
    return xformers.ops.memory_efficient_attention(q[None], k[None], v[None], bias)[0]


def _under_vmap(q, k, v, lengths):
    return torch.vmap(lambda *operands: _varlen(*operands, lengths))(q[None], k[None], v[None])[0]


def check_that_sequences_stay_apart(attend, device="cpu", lengths=((70, 3, 0, 4, 9, 5), (66, 5, 4, 0, 7, 3)), size=8):
    """Each operand in turn is spoilt in the second and the last sequence, and in the padding after that."""
    counts = [[*each, 2] for each in (lengths[0], lengths[1], lengths[1], lengths[0])]
    spoilt = [torch.arange(len(own)).repeat_interleave(torch.tensor(own)) for own in counts]
    spoilt = [(owners == 1) | (owners >= len(lengths[0]) - 1) for owners in spoilt]

    def results(which=None, bad=None):
        torch.manual_seed(0)
        operands = [torch.randn(len(rows), 2, size) for rows in spoilt]
        if bad:
            operands[which][spoilt[which]] = bad
        *inputs, gradient = (each.to(device).requires_grad_() for each in operands)
        out = attend(*inputs, lengths)
        return [each.cpu() for each in (*torch.autograd.grad(out, inputs, gradient), out)]

    clean = results()
    for which, bad in enumerate((math.nan, math.inf, math.nan, -math.inf)):
        found = results(which, bad)
        assert not found[0].isfinite().all()
        for got, wanted, rows in zip(found, clean, spoilt):
            assert torch.equal(got[~rows], wanted[~rows])


def test_nan_stays_in_its_packed_sequence(device):
    check_that_sequences_stay_apart(_varlen, device)


@pytest.mark.parametrize(
    "attend",
    [_block_diagonal, _under_vmap, partial(_varlen, dropout_p=0.3), partial(_varlen, window_size=(2, 1))],
    ids=["xformers", "vmap", "dropout", "window"],
)
def test_nan_stays_in_its_packed_sequence_by_every_route(attend):
    check_that_sequences_stay_apart(attend)


def test_nan_stays_in_its_packed_sequence_without_blas():
    check_that_sequences_stay_apart(_varlen, lengths=((1, 1, 1), (4, 3, 5)), size=1)


@pytest.mark.parametrize("lengths", [(21, 21), (21, 13)])
def test_padding_is_taken_out_and_put_back(lengths, drawn):
    (qkv,), mask = drawn((2, 21, 3, 2, 8)), (torch.arange(21) < torch.tensor(lengths)[:, None])
    tokens, indices, cu_seqlens, longest, used = bert_padding.unpad_input(qkv, mask)
    assert (cu_seqlens.tolist(), longest, used.tolist()) == ([0, 21, sum(lengths)], 21, list(lengths))
    out = bert_padding.pad_input(flash_attn.flash_attn_varlen_qkvpacked_func(tokens, cu_seqlens, 21), indices, 2, 21)
    wanted = [plain(*each[:length].unbind(1))[0] for each, length in zip(qkv, lengths)]
    close(out, torch.nn.utils.rnn.pad_sequence(wanted, batch_first=True), [qkv])


def turned(x, angles, interleaved):
    """Each pair as a complex number. `x` has (length, heads, 8), and two of its pairs turn."""
    order = [0, 1, 2, 3] if interleaved else [0, 2, 1, 3]
    pairs = torch.view_as_complex(x.cpu()[..., order].unflatten(-1, (2, 2)).contiguous()) * (1j * angles[:, None]).exp()
    return torch.cat([torch.view_as_real(pairs).flatten(-2)[..., order], x.cpu()[..., 4:]], -1)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embeddings(interleaved, drawn):
    (qkv,), layer = drawn((1, 5, 3, 2, 8)), rotary.RotaryEmbedding(4, 100, interleaved)
    angles = torch.arange(9.0)[:, None] * torch.tensor([1, 0.1])
    q, k, v = qkv[0].unbind(1)
    wanted = torch.stack([turned(q, angles[2:7], interleaved), turned(k, angles[2:7], interleaved), v.cpu()], 1)
    close(layer(qkv.clone(), seqlen_offset=2)[0], wanted, [qkv])
    tables, q = (angles.cos(), angles.sin()), qkv[0, :, 0]
    got = rotary.apply_rotary_emb(q, *tables, interleaved, False, starts(4), starts(2, 3), 3)
    close(got, turned(q, angles[[0, 1, 4, 5, 6]], interleaved), [qkv])


@pytest.mark.parametrize("paged", [False, True])
@torch.no_grad()
def test_a_cache_is_extended_and_its_unwritten_part_is_not_read(paged, drawn):
    q, k, v, *caches = drawn((2, 2, 4, 8), *[(2, 2, 2, 8)] * 2, *[(2, 12, 2, 8)] * 2)
    held, angles = [7, 1], torch.rand(12, 2)
    for cache, (at, length) in itertools.product(caches, enumerate(held)):
        cache[at, length:] = math.nan
    options = {"cache_seqlens": torch.tensor(held), "causal": True}
    given = [cache.view(6, 4, 2, 8).flip(0) if paged else cache.clone() for cache in caches]
    if paged:
        options["block_table"] = torch.tensor([[5, 4, 3], [2, 99, 99]])
    out = flash_attn.flash_attn_with_kvcache(q, *given, k, v, angles.cos(), angles.sin(), **options)
    for at, length in enumerate(held):
        query, key = (turned(each[at], angles[length : length + 2], True) for each in (q, k))
        keys, values = (torch.cat([old[at, :length].cpu(), new.cpu()]) for old, new in zip(caches, (key, v[at])))
        close(out[at], plain(query, keys, values, (-1, 0))[0])
        close((given[0].flip(0).view(2, 12, 2, 8) if paged else given[0])[at, : length + 2], keys)
    with torch.utils.flop_counter.FlopCounterMode(display=False):  # which takes no fused kernel
        assert flash_attn.flash_attn_with_kvcache(q, *caches, cache_seqlens=torch.tensor(held)).isfinite().all()
    with pytest.raises(RuntimeError, match="have 12 positions"):
        flash_attn.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=11)


def test_the_separate_passes_that_ring_attention_calls(drawn):
    inputs, options = drawn((2, 21, 4, 8), (2, 30, 2, 8), (2, 30, 2, 8)), (0.0, 8**-0.5, False, 3, 5, 0.0, None)
    out, lse, *_ = flash_attn_interface._wrapped_flash_attn_forward(*inputs, *options, False)
    found = [torch.empty_like(each) for each in inputs]
    flash_attn_interface._wrapped_flash_attn_backward(out.cos(), *inputs, out, lse, *found, *options, False)
    for pair in zip(found, torch.autograd.grad(batched(*inputs, window=(3, 5))[0].sin().sum(), inputs)):
        close(*pair)
    with pytest.raises(RuntimeError, match="return_softmax is only supported when p_dropout > 0"):
        flash_attn_interface._wrapped_flash_attn_forward(*inputs, *options, True)


def test_backward_draws_the_same_dropout(drawn, monkeypatch):
    monkeypatch.setattr(calls, "_MOST_SCORES", 1)
    (q, k), v = drawn(*[(1, 20, 1, 20)] * 2), torch.eye(20).view(1, 20, 1, 20).requires_grad_()
    weights = flash_attn.flash_attn_func(q, k, v, 0.5, causal=True)  # since the values are the identity
    assert 60 < weights.count_nonzero() < 150
    close(weights, batched(q, k, v, window=(-1, 0))[0] * (weights != 0).cpu() * 2, [q, k])


def test_no_scores_are_kept_for_backward(drawn):
    inputs, sizes = drawn(*[(1, 40, 1, 8)] * 3), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
        flash_attn.flash_attn_func(*inputs, window_size=(4, 4))
    assert max(sizes) == 40 * 8


def test_transforms_and_second_derivatives(drawn):
    q, k, v = drawn(*[(2, 6, 2, 8)] * 3)
    ours, theirs = (
        (lambda *x: flash_attn.flash_attn_func(*x, window_size=(2, 1), softcap=2.0)),
        (lambda *x: batched(*x, window=(2, 1), softcap=2.0)[0]),
    )
    close(torch.vmap(ours)(q[None], k[None], v[None])[0], theirs(q, k, v))
    close(*(torch.autograd.grad(f(q, k, v).sin().sum(), q, create_graph=True)[0] for f in (ours, theirs)), [q, k, v])


def test_bad_and_unserved_arguments_raise(drawn):
    (x,) = drawn((6, 2, 8))
    for wrong in ([0, 7], [0, 4, 3], [-1, 6]):
        with pytest.raises(RuntimeError, match="cu_seqlens_q must rise"):
            flash_attn.flash_attn_varlen_func(x, x, x, *[torch.tensor(wrong)] * 2, 6, 6)
    with pytest.raises(RuntimeError, match="batch, length, heads"):
        flash_attn.flash_attn_func(x, x, x)
    with pytest.raises(RuntimeError, match="alibi_slopes"):
        flash_attn.flash_attn_func(*[x[None]] * 3, alibi_slopes=torch.ones(3))
    with pytest.raises(UnsupportedError, match="return_attn_probs"):
        flash_attn.flash_attn_func(*[x[None]] * 3, 0.1, return_attn_probs=True)
    with pytest.raises(UnsupportedError, match="does not take window"):
        sageattention.sageattn(*[x[None]] * 3, window=3)
    with pytest.raises(ValueError, match="for 5 queries"):
        xformers.ops.memory_efficient_attention(*[x[None]] * 3, fmha.BlockDiagonalMask.from_seqlens([2, 3]))


_BLOCKS, _BIASES = fmha.BlockDiagonalMask.from_seqlens([2, 1], [1, 3]), fmha.attn_bias
PICTURES = {
    "x... xx.. xxx.": xformers.ops.LowerTriangularMask(),
    "xx.. xxx. xxxx": _BIASES.LowerTriangularFromBottomRightMask(),
    "xx.. .xx. ..xx": _BIASES.LowerTriangularFromBottomRightMask().make_local_attention(2),
    ".xx. ..xx ...x": _BIASES.LocalAttentionFromBottomRightMask(0, 1),
    "x... x... .xxx": _BLOCKS,
    "x... x... .x..": _BLOCKS.make_causal(),
    "x... .... .x..": _BLOCKS.make_local_attention(1),
    ".... x... ..xx": _BLOCKS.make_local_attention_from_bottomright(2),
    "x... ..x. ..xx": _BIASES.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens([1, 2], 2, [1, 2]),
}


@pytest.mark.parametrize("picture", PICTURES)
def test_xformers_biases(picture, drawn):
    inputs, seen = (
        drawn((1, 3, 2, 8), *[(1, 4, 2, 8)] * 2),
        torch.tensor([[c == "x" for c in row] for row in picture.split()]),
    )
    assert torch.equal(PICTURES[picture].materialize((3, 4)), seen.float().log())
    wanted = batched(*inputs, bias=(~seen) * -1e30)[0] * seen.any(1)[:, None, None]
    close(xformers.ops.memory_efficient_attention(*inputs, PICTURES[picture]), wanted, inputs)


def test_xformers_takes_three_to_five_dimensions_and_differentiates_a_bias(drawn):
    inputs = q, k, bias = drawn((2, 3, 4, 8), (2, 4, 2, 8), (2, 1, 3, 4))
    attend = xformers.ops.memory_efficient_attention
    wanted = torch.stack([plain(*each, each[1], bias=own.cpu())[0] for *each, own in zip(q, k, bias)])
    close(attend(q[:, :, 0], k[:, :, 0], k[:, :, 0], bias[:, 0].detach()), wanted[:, :, 0])
    shared, op = k[:, :, :, None].expand(2, 4, 2, 2, 8), xformers.ops.MemoryEfficientAttentionFlashAttentionOp
    close(attend(q.unflatten(2, (2, 2)), shared, shared, bias[:, None], op=op).flatten(2, 3), wanted, inputs)


def test_xformers_merges_parts_of_the_keys_and_splits_lists(drawn):
    q, k = drawn((1, 3, 2, 8), (2, 4, 2, 8))
    parts = [fmha.memory_efficient_attention_partial(q, each[None], each[None]) for each in k]
    close(fmha.merge_attentions(*zip(*parts))[0][0], plain(q[0], *[k.flatten(0, 1)] * 2)[0], [q, k])
    bias, x = fmha.BlockDiagonalMask.from_tensor_list([q, k])
    for got, each in zip(bias.split(xformers.ops.memory_efficient_attention(x, x, x, bias)), (q, k), strict=True):
        close(got, batched(each, each, each)[0])


def test_sageattention_in_both_layouts(drawn):
    inputs = drawn((2, 21, 4, 8), *[(2, 21, 2, 8)] * 2)
    wanted, lse = batched(*inputs, window=(-1, 0))
    close(sageattention.sageattn_qk_int8_pv_fp8_cuda(*inputs, "NHD", True, return_lse=True, smooth_k=False)[1], lse)
    tokens, lengths = [each.flatten(0, 1) for each in inputs], starts(21, 21)
    close(sageattention.sageattn_varlen(*tokens, lengths, lengths, 21, 21, True), wanted.flatten(0, 1))
    close(sageattention.sageattn(*(x.transpose(1, 2) for x in inputs), is_causal=True).transpose(1, 2), wanted, inputs)
