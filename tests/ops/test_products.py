"""Products, convolutions, normalisations and attention, at sizes that reach each way of computing them."""

import pytest
from digests import CLOSE, check_with_gradients, digest, noise

import torch
import torch.nn.functional as F


@pytest.mark.parametrize(
    ("first", "second"),
    [((7,), (7,)), ((1, 130), (130, 9)), ((2, 1, 33, 20), (3, 20, 17)), ((130, 70), (70, 150)), ((2, 3, 5), (5,))],
    ids=str,
)
def test_matmul(first, second, device, expect):
    left, right = noise(device, *first), noise(device, *second, scale=0.2)
    check_with_gradients(expect, left @ right, left, right)


@pytest.mark.parametrize("rows", [1, 3, 7, 70])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_linear(rows, dtype, device, expect):
    operands = [torch.randint(-8, 9, shape).to(device, dtype) / 8 for shape in ((rows, 203), (25, 203), (25,))]
    expect(digest(F.linear(*operands)))


def test_products_of_integers_complex_numbers_and_nothing(expect):
    expect(torch.arange(12).view(3, 4) @ torch.arange(20).view(4, 5))
    expect(torch.randn(2, 3, dtype=torch.complex64) @ torch.randn(3, 5, dtype=torch.complex64))
    expect(torch.ones(2, 0) @ torch.ones(0, 3))
    expect(torch.addmm(torch.full((2,), torch.nan), torch.ones(2, 2), torch.ones(2, 2), beta=0))
    expect.raises(lambda: torch.ones(2, 3) @ torch.ones(2, 3))
    expect.raises(lambda: torch.ones(2, 2) @ torch.ones(2, 2).double())


CONVOLUTIONS = {
    "unfolded": ((2, 3, 9, 8), (4, 3, 3, 2), {"stride": 2, "padding": 1, "dilation": (1, 2)}),
    "grouped": ((2, 4, 11), (6, 2, 4), {"groups": 2, "padding": "same"}),
    "depthwise": ((1, 5, 8, 8), (10, 1, 3, 3), {"groups": 5, "padding": 1}),
    "depthwise_strided": ((2, 3, 17), (3, 1, 4), {"groups": 3, "stride": 2, "dilation": 2}),
    "depthwise_wide": ((2, 2, 10, 9), (2, 1, 9, 8), {"groups": 2}),
    "pointwise": ((2, 6, 12, 12), (5, 6, 1, 1), {}),
    "volume": ((1, 2, 4, 5, 6), (3, 2, 2, 3, 3), {"padding": (0, 1, 1)}),
    "winograd": ((3, 21, 19, 22), (35, 21, 3, 3), {"padding": 1}),
    "winograd_many_channels": ((1, 150, 10, 11), (70, 150, 3, 3), {"padding": (0, 2)}),
    "winograd_in_bands": ((1, 32, 200, 170), (3, 32, 3, 3), {"padding": 1}),
    "winograd_video": ((2, 17, 5, 18, 21), (20, 17, 3, 3, 3), {"padding": 1, "stride": (2, 1, 1)}),
    "panels_strided": ((2, 5, 37, 41), (103, 5, 7, 7), {"stride": 2, "padding": 3}),
    "panels_deep": ((1, 700, 7, 9), (13, 700, 1, 1), {}),
    "panels_patches": ((2, 4, 30, 35), (14, 2, 5, 5), {"stride": 5, "groups": 2}),
    "panels_sound": ((1, 9, 333), (7, 9, 5), {"padding": 8, "dilation": 3}),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(name, expect):
    input_shape, weight_shape, options = CONVOLUTIONS[name]
    x, bias = noise("cpu", *input_shape, scale=0.5), noise("cpu", weight_shape[0])
    weight = noise("cpu", *weight_shape, scale=0.1)
    check_with_gradients(
        expect, getattr(F, f"conv{len(input_shape) - 2}d")(F.silu(x), weight, bias, **options), x, weight, bias
    )


def test_transposed_convolution(device, expect):
    x, weight = noise(device, 2, 4, 5, 6), noise(device, 4, 3, 3, 3)
    check_with_gradients(expect, F.conv_transpose2d(x, weight, None, 2, 1, 1, 2), x, weight)


@pytest.mark.parametrize(
    ("input", "weight", "settings"),
    [
        ((2, 4, 9), (4, 3, 2), (5, 3, 4, 2, 1)),
        ((1, 2, 1, 1), (2, 1, 3, 3), (2, 1, 0, 1, 1)),
        ((2, 2, 3, 1, 4), (2, 3, 2, 3, 3), ((1, 2, 3), (0, 1, 4), 0, 1, (2, 1, 2))),
        ((5, 3, 64, 64), (3, 12, 4, 4), (2, 1, 0, 1, 1)),  # a few images at a time
        ((1, 3, 150, 64), (3, 12, 5, 4), (3, 4, 2, 1, 2)),  # some rows at a time
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_transposed_convolution_with_strides(input, weight, settings, dtype, expect):
    function = getattr(F, f"conv_transpose{len(input) - 2}d")
    result = function(torch.randn(input, dtype=dtype), torch.randn(weight, dtype=dtype), None, *settings)
    expect([result.shape, result.flatten()[:: result.numel() // 90 + 1]])


def test_convolution_keeps_channels_last(expect):
    x = torch.randn(2, 3, 5, 5).to(memory_format=torch.channels_last)
    result = F.conv2d(x, torch.randn(4, 3, 3, 3))
    expect([result, result.stride()])


def test_normalisation(device, expect):
    x, weight, bias = noise(device, 3, 6, 20, 30), noise(device, 6), noise(device, 6)
    check_with_gradients(expect, F.group_norm(x * 2 + 1, 3, weight, bias), x, weight, bias)
    x, weight = noise(device, 5, 300), noise(device, 300)
    check_with_gradients(expect, F.layer_norm(x, (300,), weight) + F.rms_norm(x, (300,), weight), x, weight)
    expect(F.layer_norm(torch.tensor([300.0, -300.0], dtype=torch.float16, device=device), (2,)))


def test_softmax(device, expect):
    x = noise(device, 4, 70, 3)
    check_with_gradients(expect, x.softmax(1) + x.log_softmax(-1), x)
    expect(torch.tensor([[-torch.inf, -torch.inf], [0, -torch.inf], [torch.nan, 1]], device=device).softmax(1))


@pytest.mark.parametrize("kind", ["plain", "causal", "masked", "grouped"])
def test_attention(kind, device, expect):
    query = noise(device, 1, 140, 4, 8).transpose(1, 2)
    key, value = (noise(device, 1, 2 if kind == "grouped" else 4, 600, 8) for _ in range(2))
    mask = (torch.rand(140, 600) > 0.5).index_fill(0, torch.tensor([3]), False).to(device) if kind == "masked" else None
    options = {"attn_mask": mask, "is_causal": kind == "causal", "enable_gqa": kind == "grouped"}
    with torch.no_grad():
        expect(digest(F.scaled_dot_product_attention(query, key, value, **options)), **CLOSE)
    check_with_gradients(expect, F.scaled_dot_product_attention(query, key, value, **options), key, value)


@pytest.mark.parametrize("kind", ["causal", "masked"])
def test_long_attention_recomputes_its_weights(kind, device, expect):
    query, key, value = noise(device, 1, 4, 520, 8), noise(device, 1, 2, 530, 8), noise(device, 1, 2, 530, 8)
    mask = (torch.rand(520, 530) > 0.5).index_fill(0, torch.tensor([3]), False).to(device) if kind == "masked" else None
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        result = F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, enable_gqa=True)
    assert max(tensor.untyped_storage().nbytes() for tensor in saved) <= 520 * 530 * 4
    check_with_gradients(expect, result, query, key, value)


@pytest.mark.parametrize(("rows", "dtype"), [(64, "float32"), (75, "float32"), (33, "bfloat16"), (130, "bfloat16")])
def test_many_rows_times_a_weight(rows, dtype, expect):
    x, flat = ((torch.randn(size) / 6).to(getattr(torch, dtype)) for size in ((rows, 1062), 101 * 1064 + 1))
    for start in (0, 1):
        result = F.linear(x, flat[start : start + 101 * 1064].view(101, 1064)[:, :1062])
        expect([result[::16, ::5].contiguous(), result[-1]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_tall_input_with_a_bias(dtype, expect):
    x, weight, bias = (torch.randint(-8, 9, shape).to(dtype) / 8 for shape in ((1100, 1024), (100, 1024), (200,)))
    expect(digest(F.linear(x.relu(), weight, bias[::2])))
    expect(digest(F.linear(x.requires_grad_(), weight, bias[100:] * 2).detach()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("rows", "depth"), [(5, 1120), (47, 1120), (47, 1121), (100, 1120)])
def test_half_precision_in_tiles(rows, depth, dtype, expect):
    x, weight = (torch.randint(-8, 9, shape).to(dtype) / 8 for shape in ((rows, depth), (160, depth)))
    expect(digest(F.linear(x, weight)))


@pytest.mark.parametrize(("queries", "keys", "depth"), [(13, 5, 40), (77, 300, 24), (197, 197, 64)])
def test_attention_with_ragged_tiles(queries, keys, depth, expect):
    query, key, value = (torch.randn(2, length, 3, depth).transpose(1, 2) for length in (queries, keys, keys))
    for options in ({}, {"is_causal": True}, {"attn_mask": torch.randn(2, 1, 1, keys)}):
        expect(digest(F.scaled_dot_product_attention(query, key, value[..., :17], **options)), **CLOSE)


def test_a_complex_product_of_some_size(device, expect):
    left, right = (torch.randn(shape, dtype=torch.complex64).to(device) for shape in ((2, 7, 5), (2, 6, 7)))
    expect(left.mT @ right.mT)


def test_hand_made_filters_give_exact_zeros_and_counts(expect):
    mask = (torch.rand(1, 32, 64, 64) < 0.001).float()
    expect(F.conv2d(mask, torch.ones(16, 32, 3, 3), padding=1)[0, 0], rtol=0, atol=0)
    causal, x = torch.randn(32, 32, 3, 3), torch.randn(1, 32, 64, 64)
    causal[:, :, 2] = 0
    before = F.conv2d(x, causal, padding=1)
    x[:, :, 30:] = 9
    expect(F.conv2d(x, causal, padding=1)[:, :, :30].equal(before[:, :, :30]))


def test_a_depthwise_kernel_of_many_taps(device, expect):
    x, weight = torch.randn(2, 2, 13, 14).to(device), (torch.randn(4, 1, 9, 11) / 9).to(device)
    expect([F.conv2d(x, weight, groups=2, stride=stride) for stride in (1, 2)])


def test_softmax_over_channels(expect):
    x = torch.randn(2, 3, 5, 4) * 30
    x[0, :, 0, 0], x[0, 1, 0, 1], x[0, 1, 0, 2] = -torch.inf, torch.nan, -torch.inf
    expect([x.softmax(1), x.log_softmax(1), x.bfloat16().softmax(0)])


@pytest.mark.parametrize("sizes", [(3, 75, 300, 83), (1, 541, 70, 281), (1, 17, 1100, 270)], ids=str)
def test_packed_tiles_in_every_layout(sizes, expect):
    batch, rows, depth, columns = sizes
    left, right = torch.randn(batch, rows, depth + 3)[..., 2:-1], torch.randn(batch, depth, columns) / 8
    for first in (left, left.mT.contiguous().mT):
        expect([digest(first @ second) for second in (right, right.mT.contiguous().mT, right[0])], **CLOSE)


@pytest.mark.parametrize("sizes", [(33, 16001, 40), (70, 300, 2), (70, 300, 1)], ids=str)
def test_thin_products(sizes, expect):
    rows, depth, columns = sizes
    left, right = torch.randn(rows, depth), torch.randn(depth, columns) / depth**0.5
    expect([digest(first.relu() @ right) for first in (left, left.t().contiguous().t())], **CLOSE)


@pytest.mark.parametrize("sizes", [(2, 75, 301, 83), (1, 577, 70, 281), (1, 70, 1100, 8), (1, 300, 7, 270)], ids=str)
def test_packed_tiles_in_bfloat16(sizes):
    """Small integers have exact sums in any order. NaN lies next to the operands, where no kernel may read."""
    batch, rows, depth, columns = sizes

    def in_both_orders(*shape):
        values = torch.randint(-4, 5, (batch, *shape)).bfloat16()
        by_rows, by_columns = (F.pad(each, (1, 2, 1, 1), value=torch.nan) for each in (values, values.mT.contiguous()))
        return by_rows[:, 1:-1, 1:-2], by_columns[:, 1:-1, 1:-2].mT

    lefts, rights = in_both_orders(rows, depth), in_both_orders(depth, columns)
    wanted = torch.from_numpy(lefts[0].float().numpy() @ rights[0].float().numpy()).bfloat16()
    assert all(torch.equal(left @ right, wanted) for left in lefts for right in rights)


@pytest.mark.parametrize(
    ("shape", "weight", "settings"),
    [
        ((2, 19, 1300), (21, 19, 5), {"padding": 9, "dilation": 4}),
        ((37, 70, 8, 7), (35, 70, 4, 4), {"padding": 1, "stride": 2}),
        ((1, 40, 33, 35), (18, 20, 3, 3), {"padding": (36, 12), "dilation": (36, 12), "groups": 2}),
        ((3, 17, 41, 50), (40, 17, 1, 2), {"padding": (2, 0), "stride": (2, 3)}),
        ((2, 17, 9, 21, 23), (9, 17, 2, 3, 3), {"padding": (0, 1, 2), "stride": (2, 1, 2)}),
    ],
    ids=str,
)
def test_convolution_by_regions(shape, weight, settings, expect):
    x, weight = noise("cpu", *shape), noise("cpu", *weight, scale=0.1)
    for source in (F.relu(x), x.movedim(1, -1).contiguous().movedim(-1, 1)):
        result = getattr(F, f"conv{len(shape) - 2}d")(source, weight, **settings)
        check_with_gradients(expect, result.contiguous(), x, weight)


@pytest.mark.parametrize(
    ("shape", "weight", "settings"),
    [
        ((1, 12, 150, 140), (3, 12, 5, 6), {"padding": (4, 1), "dilation": (2, 1)}),
        ((3, 34, 800), (2, 17, 4), {"padding": 2, "groups": 2}),
        ((2, 2, 40, 41), (9, 2, 3, 3), {"padding": (0, 3)}),
    ],
    ids=str,
)
def test_convolution_to_and_from_few_channels(shape, weight, settings, expect):
    x, weight = noise("cpu", *shape), noise("cpu", *weight, scale=0.1)
    result = getattr(F, f"conv{len(shape) - 2}d")(F.relu(x), weight, **settings)
    check_with_gradients(expect, result, x, weight)


def test_winograd_with_channels_last(expect):
    x = torch.randn(3, 32, 19, 22).to(memory_format=torch.channels_last).requires_grad_()
    weight = noise("cpu", 48, 32, 3, 3, scale=0.1)
    check_with_gradients(expect, F.conv2d(F.silu(x), weight, padding=1), x, weight)


@pytest.mark.parametrize(("shape", "groups"), [((1, 15, 19, 23), 5), ((3, 1080, 2, 3), 9)], ids=str)
def test_group_norm_with_channels_last(shape, groups, expect):
    x = (torch.randn(shape) + 2).to(memory_format=torch.channels_last).requires_grad_()
    check_with_gradients(expect, F.group_norm(x, groups), x)
    expect(F.group_norm(x.detach().bfloat16(), groups)[:, ::50, -1].contiguous())
    expect(digest(F.rms_norm(x.unflatten(1, (groups, -1)), (shape[1] // groups, *shape[2:]))), **CLOSE)


@pytest.mark.parametrize(
    ("shape", "taps", "settings"),
    [
        ((2, 5, 7, 7), (7, 7), {"padding": 3}),
        ((1, 3, 150, 131), (3, 3), {"padding": 1, "stride": 2}),
        ((2, 3, 90, 200), (2, 5), {"padding": (0, 4), "dilation": (3, 2)}),
    ],
    ids=str,
)
def test_depthwise_planes(shape, taps, settings, expect):
    x, weight = noise("cpu", *shape), noise("cpu", shape[1], 1, *taps, scale=0.2)
    check_with_gradients(expect, F.conv2d(F.relu(x), weight, groups=shape[1], **settings), x, weight)


def test_an_infinity_reaches_only_the_depthwise_taps_that_read_it(expect):
    x, weight = torch.ones(1, 2, 4, 5), noise("cpu", 2, 1, 3, 3)
    x[0, 0, 1, 0] = torch.inf
    expect(torch.autograd.grad(F.conv2d(x, weight, groups=2).sum(), weight))


NORMS = {
    "layer": lambda x, weight, bias: F.layer_norm(x.mT, (6,), weight, bias),
    "rms": lambda x, weight, bias: F.rms_norm(x.mT, (6,), weight) + bias,
    "group": lambda x, weight, bias: F.group_norm(x, 3, weight, bias),
    "group without pixels": lambda x, weight, bias: F.group_norm(x[..., 0], 1, weight, bias),
    "batch": lambda x, weight, bias: F.batch_norm(x, None, None, weight, bias, True),
    "batch in evaluation": lambda x, weight, bias: F.batch_norm(x, bias.detach(), x.new_ones(6), weight, bias),
    "instance": lambda x, weight, bias: F.instance_norm(x, weight=weight, bias=bias),
}


@pytest.mark.parametrize("name", NORMS)
def test_first_and_second_gradients_of_norms(name, device, expect):
    inputs = noise(device, 2, 6, 5), noise(device, 6), noise(device, 6)
    expect(torch.autograd.grad(NORMS[name](*inputs).sin().sum(), inputs), **CLOSE, strides=False)
    first, *_ = torch.autograd.grad(NORMS[name](*inputs).sin().sum(), inputs, create_graph=True)
    expect(torch.autograd.grad(first.square().sum(), inputs), **CLOSE, strides=False)


def test_causal_attention_never_reads_the_unwritten_part_of_a_cache(device, expect):
    query, cache = torch.randn(1, 1, 4, 8), torch.randn(1, 1, 600, 8)
    cache[:, :, 512:] = torch.nan
    query, cache = (each.to(device).requires_grad_() for each in (query, cache))
    result = F.scaled_dot_product_attention(query, cache, cache, is_causal=True)
    of_query, of_cache = torch.autograd.grad(result.sum(), (query, cache))
    expect([result, of_query, of_cache[:, :, :6], of_cache.isnan().any()], strides=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_short_attention_of_many_heads_with_a_broadcast_gradient(dtype, expect):
    query, key, value = (torch.randn(2, 70, heads, 16).to(dtype).requires_grad_() for heads in (4, 2, 2))
    operands = [each.transpose(1, 2) for each in (query, key, value)]
    result = F.scaled_dot_product_attention(*operands, is_causal=True, enable_gqa=True)
    result.backward(torch.randn(16).to(dtype).expand(result.shape))
    tolerance = CLOSE if dtype is torch.float32 else {"rtol": 2e-2, "atol": 3e-2}
    expect([digest(each) for each in (result, query.grad, key.grad, value.grad)], **tolerance)


def test_cross_entropy_over_a_large_vocabulary(device, expect):
    logits, labels = torch.randn(130, 1 << 15).bfloat16().to(device).requires_grad_(), torch.arange(130, device=device)
    F.cross_entropy(logits.float(), labels * 9, ignore_index=18).backward()
    expect([logits.grad[:4, :30], logits.grad[-1, 1155:1165]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_many_small_transforms(dtype, expect):
    points, poses = (torch.randint(-4, 5, shape).to(dtype) for shape in ((3001, 3), (2100, 4, 4)))
    results = points @ poses[0, :3].mT[:3], poses @ poses.mT, poses[:, :, :3] @ points[:2100, :, None]
    expect([result[::701] for result in results], strides=False)
