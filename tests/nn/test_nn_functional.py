"""The composed functions of nn.functional: values, gradients, shapes on `meta`, and errors."""

import math

import pytest

import torch
import torch.nn.functional as F

IMAGE, SCORES = (1, 2, 3, 4), (3, 4)


def like(x, data):
    return torch.tensor(data, device=x.device)


def grid(x):
    return F.affine_grid(like(x, [[[1.2, 0.3, 0.1], [-0.4, 1.1, 0.2]]]), (1, 2, 2, 3), align_corners=False)


CASES = {
    "max_pool_ties": (IMAGE, lambda x: F.max_pool2d(x.relu(), 2, 1, 1, dilation=(1, 2))),
    "max_pool_ceil": (IMAGE, lambda x: F.max_pool2d(x, 2, ceil_mode=True)),
    "max_unpool": (IMAGE, lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)),
    "avg_pool": (IMAGE, lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False)),
    "adaptive_avg_pool": (IMAGE, lambda x: F.adaptive_avg_pool2d(x, (2, 3))),
    "adaptive_max_pool": (IMAGE, lambda x: F.adaptive_max_pool2d(x, (2, None))),
    "nearest_whole": (IMAGE, lambda x: F.interpolate(x, scale_factor=(1, 2))),
    "nearest_exact": (IMAGE, lambda x: F.interpolate(x, scale_factor=0.8, mode="nearest-exact")),
    "bilinear": (IMAGE, lambda x: F.interpolate(x, (2, 5), mode="bilinear", align_corners=True)),
    "bicubic": (IMAGE, lambda x: F.interpolate(x, scale_factor=(0.7, 1.1), mode="bicubic")),
    "antialias": (IMAGE, lambda x: F.interpolate(x, (2, 2), mode="bicubic", antialias=True)),
    "lanczos": (IMAGE, lambda x: F.interpolate(x, (2, 3), mode="lanczos", antialias=True)),
    "grid_sample": (IMAGE, lambda x: F.grid_sample(x, grid(x), align_corners=False)),
    "grid_sample_cubic": (IMAGE, lambda x: F.grid_sample(x, grid(x), "bicubic", "reflection", align_corners=True)),
    "pad_reflect": (SCORES, lambda x: F.pad(x, (2, -1), "reflect")),
    "pad_circular": (SCORES, lambda x: F.pad(x, (1, 2), "circular")),
    "fold_unfold": (IMAGE, lambda x: F.fold(F.unfold(x, 2, padding=1, stride=2), (3, 4), 2, padding=1, stride=2)),
    "pixel_shuffle": ((4, 1, 2), lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2).mT, 2)),
    "batch_norm": (SCORES, lambda x: F.batch_norm(x, None, None, x[0], x[1], training=True)),
    "cosine_similarity": (SCORES, lambda x: F.cosine_similarity(x, x[:1] + 1)),
    "embedding": (SCORES, lambda x: F.embedding(like(x, [[0, 2, 2, 1]]), x, padding_idx=1, scale_grad_by_freq=True)),
    "embedding_bag": (SCORES, lambda x: F.embedding_bag(like(x, [0, 2, 1]), x, like(x, [0, 2, 2]), mode="max")),
    "cross_entropy": (
        SCORES,
        lambda x: F.cross_entropy(x, like(x, [1, -100, 3]), like(x, [1.0, 2, 3, 4]), label_smoothing=0.1),
    ),
    "cross_entropy_soft": (SCORES, lambda x: F.cross_entropy(x, x.detach().flip(0).softmax(1), reduction="none")),
    "binary_cross_entropy": ((3,), lambda x: F.binary_cross_entropy(x.sigmoid(), like(x, [0.0, 1.0, 0.3]))),
    "huber": (SCORES, lambda x: F.huber_loss(x[0], x[1], delta=0.7)),
    "grouped_mm": ((4, 4), lambda x: F.grouped_mm(x, torch.stack([x, -x, x + 1]), offs=like(x, [1, 1, 4]).int())),
}
ON_EVERY_DEVICE = ("avg_pool", "bilinear", "embedding", "cross_entropy")


def check(name, device, expect):
    shape, function = CASES[name]
    x = torch.randn(shape).to(device).requires_grad_()
    result = function(x)
    result.backward(torch.randn(result.shape).to(device))
    expect([result, x.grad])
    assert torch.allclose(function(x.detach()), result, atol=1e-6)  # some take a shorter route without autograd
    return result


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, expect):
    check(name, "cpu", expect)


@pytest.mark.parametrize("name", ON_EVERY_DEVICE)
def test_result_stays_on_the_device(name, device, expect):
    assert check(name, device, expect).device.type == device


@pytest.mark.parametrize("name", [name for name in CASES if name not in ("grouped_mm", "lanczos", "max_unpool")])
def test_shape_on_meta(name, expect):
    shape, function = CASES[name]
    expect(list(function(torch.empty(shape, device="meta")).shape))


RANDOM = {
    "dropout": lambda x: F.dropout(x, 0.3),
    "dropout1d": lambda x: F.dropout1d(x, inplace=True),
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.3, training=True),
    "rrelu": lambda x: F.rrelu(x, training=True),
    "gumbel_softmax": lambda x: F.gumbel_softmax(x, hard=True),
    "fractional_max_pool": lambda x: F.fractional_max_pool2d(x[None], 1, (2, 3)),
}


@pytest.mark.parametrize("name", RANDOM)
def test_random_function_follows_the_seed(name, expect):
    expect([RANDOM[name](torch.randn(SCORES)), torch.rand(1)])


def test_ctc_loss_with_an_impossible_alignment(expect):
    log_probs = torch.randn(3, 2, 3).log_softmax(2).requires_grad_()
    arguments = log_probs, torch.tensor([1, 2, 1, 1]), [3, 2], [2, 2]
    F.ctc_loss(*arguments, zero_infinity=True).backward()
    expect([F.ctc_loss(*arguments, reduction="none"), log_probs.grad])


def test_uint8_images_round_as_in_pytorch(expect):
    image = torch.randint(256, (1, 1, 5, 6), dtype=torch.uint8)
    for antialias in (False, True):
        expect(F.interpolate(image, (3, 7), mode="bicubic", antialias=antialias))


def test_max_norm_shrinks_only_the_rows_that_are_read(expect):
    table = torch.randn(SCORES) * 3
    expect([F.embedding(torch.tensor([2, 0, 2]), table, max_norm=1.0), table])


ERRORS = {
    "class_out_of_range": lambda: F.cross_entropy(torch.ones(SCORES), torch.tensor([0, 4, 1])),
    "row_out_of_range": lambda: F.embedding(torch.tensor([3]), torch.ones(SCORES)),
    "negative_row": lambda: F.embedding(torch.tensor([-1]), torch.ones(SCORES)),
    "one_hot_too_few": lambda: F.one_hot(torch.tensor([3]), 3),
    "window_too_large": lambda: F.max_pool2d(torch.ones(IMAGE), 4),
    "reflection_too_wide": lambda: F.pad(torch.ones(SCORES), (4, 0), "reflect"),
    "size_and_scale": lambda: F.interpolate(torch.ones(IMAGE), 2, 2.0),
    "one_value_per_channel": lambda: F.batch_norm(torch.ones(1, 2), None, None, training=True),
    "not_a_probability": lambda: F.binary_cross_entropy(torch.tensor([2.0]), torch.tensor([1.0])),
    "unknown_reduction": lambda: F.mse_loss(torch.ones(1), torch.ones(1), reduction="median"),
}


@pytest.mark.parametrize("name", ERRORS)
def test_bad_arguments_raise(name, expect):
    expect.raises(ERRORS[name])


@pytest.mark.parametrize("fill", [3.3, -9999.9, 1000000.1])
def test_norms_of_equal_values_are_zero(fill, device, expect):
    x = torch.full((2, 8, 12, 8), fill).to(device)
    expect(F.layer_norm(x, x.shape[1:]), rtol=0, atol=0)
    expect(F.group_norm(x, 2), rtol=0, atol=0)


def test_a_group_norm_of_equal_values_is_zero_with_channels_last():
    """PyTorch's own is not."""
    assert not F.group_norm(torch.full((2, 8, 12, 8), -9999.9).contiguous(memory_format=torch.channels_last), 2).any()


ELEMENTWISE_LOSSES = {
    "mse": F.mse_loss,
    "smooth_l1": lambda *operands, **options: F.smooth_l1_loss(*operands, beta=0.5, **options),
    "binary_cross_entropy": F.binary_cross_entropy,
    "with_logits": F.binary_cross_entropy_with_logits,
}


@pytest.mark.parametrize("name", ELEMENTWISE_LOSSES)
def test_elementwise_losses_and_their_slopes_at_the_edges(name, device, expect):
    wild = [math.inf, -math.inf, math.nan] if name == "smooth_l1" else [0.25] * 3
    input = torch.tensor([0.0, 1.0, 1.0, 0.5, 0.75, *wild], device=device, requires_grad=True)
    target = torch.tensor([1.0, 1.0, 0.5, 0.5, 0.0, 0.5, 0.25, 1.0], device=device, requires_grad=True)
    loss = ELEMENTWISE_LOSSES[name](input, target, reduction="none")
    slopes = torch.autograd.grad(loss.sum(), (input, target), create_graph=True)
    expect([loss, *slopes, torch.autograd.grad(slopes[0].sum(), input)[0][3:5]])
