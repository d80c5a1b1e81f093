"""Subscripts, gathers, scatters, joins and rearrangements, against PyTorch."""

import numpy as np
import pytest

import torch
import torch.nn.functional as F


def cube(device="cpu"):
    return torch.arange(24.0).view(2, 3, 4).to(device)


SUBSCRIPTS = {
    "integers": (1, -1),
    "slices": (slice(None), slice(1, None), slice(None, None, 2)),
    "empty_slice": (0, slice(2, 1)),
    "new_axes": (None, ..., None, 1),
    "numpy_integer": np.int64(1),
    "scalar_tensor": torch.tensor(1),
    "true": (0, True),
    "false": False,
    "list": (slice(None), [2, 0, -1]),
    "array": np.array([1, 0]),
    "neighbours": (slice(None), torch.tensor([[2], [0]]), [1, 3]),
    "separated": ([0, 1], slice(None), [1, 2]),
    "integer_and_list": (0, slice(None), [1, 2]),
    "mask": cube()[..., 0] > 6,
    "last_mask": (..., [True, False, True, False]),
}


@pytest.mark.parametrize("name", SUBSCRIPTS)
def test_subscript_reads_and_writes(name, expect):
    x, index = cube(), SUBSCRIPTS[name]
    part = x[index]
    expect([part, part.data_ptr() == x[index].data_ptr() if part.numel() else None])
    x[index] = -part
    expect(x)
    x[index] = 7
    expect(x)


BAD_CALLS = {
    "integer": lambda x: x[2],
    "too_many": lambda x: x[0, 0, 0, 0],
    "negative_step": lambda x: x[::-1],
    "float_index": lambda x: x[torch.zeros(1)],
    "mask_shape": lambda x: x[torch.ones(3, dtype=torch.bool)],
    "index_shapes": lambda x: x[[0, 1], [0, 1, 2]],
    "list": lambda x: x[[0, 2]],
    "negative_list": lambda x: x[[-3]],
    "empty_dimension": lambda x: x[:0][[0]],
    "gather": lambda x: x.gather(0, torch.tensor([[[-1]]])),
    "index_select": lambda x: x.index_select(0, torch.tensor([2**40])),
    "take": lambda x: x.take(torch.tensor([24])),
    "assigned_list": lambda x: x.__setitem__(0, [1]),
    "assigned_dtype": lambda x: x.__setitem__([0], torch.ones(4, dtype=torch.long)),
    "assigned_overflow": lambda x: x.__setitem__(0, 1e300),
    "cat_sizes": lambda x: torch.cat([x, x[:, :2]]),
    "cat_nothing": lambda x: torch.cat([]),
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_bad_call_raises(name, expect):
    expect.raises(lambda: BAD_CALLS[name](cube()))


@pytest.mark.parametrize("bad", [4, -5, 2**32, 2**62])
def test_index_out_of_range_raises_and_touches_nothing_else(bad, device):
    memory = torch.zeros(12, device=device)
    middle, index = memory[4:8], torch.tensor([bad], device=device)
    with pytest.raises(IndexError, match=f"index {bad} is out of bounds"):
        middle.index_put_((index,), torch.ones(1, device=device)).cpu()
    with pytest.raises(IndexError, match=f"index {bad} is out of bounds"):
        middle[index].cpu()
    assert memory.tolist() == [0] * 12


def test_synchronize_reports_an_index_out_of_range(device):
    if device == "cpu":
        pytest.skip("the CPU raises at once")
    torch.zeros(4, device=device)[torch.tensor([4])]
    with pytest.raises(RuntimeError, match="device-side assert"):
        torch.cuda.synchronize()
    torch.cuda.synchronize()


@pytest.mark.parametrize("name", ["index_add_", "index_copy_"])
def test_a_tracked_write_reaches_views_and_spoils_saved_values(name, device, expect):
    leaf, rows = (torch.randn(count, 2).to(device).requires_grad_() for count in (4, 2))
    x = leaf * 2
    view, earlier = x[1:], x.sin()
    getattr(x, name)(0, torch.tensor([3, 0], device=device), rows)
    expect(torch.autograd.grad(x.pow(3).sum() + view.square().sum(), [leaf, rows], retain_graph=True))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        earlier.sum().backward()


@pytest.mark.parametrize("count", [5, 3000])
def test_duplicate_indices_all_count(count, device, expect):
    index, rows = torch.randint(7, (count,)).to(device), torch.randint(9, (count, 3)).float().to(device)
    expect(rows.new_zeros(7, 3).index_add_(0, index, rows))
    expect(rows.new_zeros(7).scatter_reduce(0, index, rows[:, 0], "amax", include_self=False))
    expect(rows.new_zeros(7).scatter_(0, index, index.float()))


def test_nonzero_across_blocks(device, expect):
    mask = (torch.arange(3000) % 499 == 0).view(3, 1000).to(device)
    expect([mask.nonzero(), torch.zeros_like(mask).nonzero()])


INDEX = torch.tensor([2, 0, 2])
DIFFERENTIABLE = {
    "subscript": lambda x: x[:, INDEX],
    "gather": lambda x: x[0].gather(1, INDEX[:, None]),
    "index_add": lambda x: x[0].index_add(0, INDEX, x[1], alpha=2),
    "index_copy": lambda x: x[0].index_copy(0, INDEX[:2], x[1, :2]),
    "index_fill": lambda x: x[0].index_fill(0, INDEX, x[1, 1, 1]),
    "product": lambda x: x[0].scatter_reduce(0, INDEX[:, None], x[0, :, :1], "prod"),
    "mean": lambda x: x[0].scatter_reduce(0, INDEX[:, None], x[1, :, :1], "mean", include_self=False),
    "maxima_tied_with_what_is_left_out": lambda x: x[0].scatter_reduce(
        0, INDEX[:, None], x[0, INDEX, :1], "amax", include_self=False
    ),
    "tied_maxima": lambda x: x[0].scatter_reduce(0, INDEX[:, None], x[0, :, :1], "amax"),
    "masked_scatter": lambda x: x[0].masked_scatter(x[0] > 8, x[1]),
    "put": lambda x: x[0].t().put(INDEX, x[1, :, 0], accumulate=True),
    "cat": lambda x: torch.cat([x[0], torch.empty(0), x[1, :, :2].double()], -1),
    "stack": lambda x: torch.stack([x[0, 0], x[1, 1]], 1),
    "block_diag": lambda x: torch.block_diag(x[0, 0], x[1, :2, :1]),
    "repeat": lambda x: x[0, :2, :2].repeat(2, 1, 2),
    "repeat_interleave": lambda x: x[0].repeat_interleave(INDEX, 0),
    "flip": lambda x: x.transpose(0, 2).flip(0, 1),
    "roll": lambda x: x.roll((1, -1), (1, 2)),
    "triangles": lambda x: x.tril(1) + x.triu(-1),
    "diag_embed": lambda x: x[0, :2, :2].diag_embed(1),
    "slice_scatter": lambda x: x[0].slice_scatter(x[1, :, :2], 1, step=2),
    "restrided": lambda x: (x * 2).transpose_(0, 1).unsqueeze_(0),
    "complex_part": lambda x: torch.view_as_complex(x.view(12, 2)).imag,
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_value_and_gradient(name, expect):
    x = cube().requires_grad_()
    result = DIFFERENTIABLE[name](x)
    result.backward(torch.arange(result.numel(), dtype=result.dtype).view(result.shape))
    expect([result.detach(), x.grad])


def test_results_have_pytorchs_strides(expect):
    image = torch.ones(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    results = [torch.cat([image, image], 1), image.flip(2), image[[1, 0]], image.diagonal(1, 2, 3), image.mT]
    expect([result.stride() for result in results])


LAID_OUT = {
    "masked_fill": lambda x: x.masked_fill(x > 0, 1),
    "scatter": lambda x: x.scatter(1, x.long(), 1),
    "index_fill": lambda x: x.index_fill(1, x.new_zeros(1).long(), 1),
    "max_pool": lambda x: F.max_pool2d(x, 2, return_indices=True)[0],
    "avg_pool": lambda x: F.avg_pool2d(x, 2),
    "interpolate": lambda x: F.interpolate(x, scale_factor=2),
    "pad": lambda x: F.pad(x, (1, 1, 1, 1), "reflect"),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "instance_norm": F.instance_norm,
    "rms_norm": lambda x: F.rms_norm(x, x.shape[-1:]),
}


@pytest.mark.parametrize("name", LAID_OUT)
def test_results_of_permuted_images_have_pytorchs_strides(name, expect, request):
    """They decide whether `view` works on a result, and in which order dropout draws for it."""
    image = torch.zeros(2, 8, 8, 8, device="cpu" if request.config.option.record else "meta")
    expect([LAID_OUT[name](image.permute(order)).stride() for order in ((0, 3, 1, 2), (0, 2, 1, 3))])


def test_meta_tensors_get_shapes(expect):
    x, index = cube("meta"), INDEX.to("meta")
    results = [x[:, index], x.index_add(1, index, x), torch.cat([x, x]), x.flip(0).tril(), x.topk(2).indices]
    expect([(list(result.shape), result.dtype, result.device.type) for result in results])


def test_joining_again_with_parts_in_other_places(device, expect):
    """The second time, plans are known."""
    for _ in range(2):
        rows = torch.randn(6, 2, 3).to(device)
        parts = [rows[4], rows[1].double(), torch.ones(2, 3, device=device), rows[0, :, :1].expand(2, 3), rows[4]]
        expect([torch.stack(parts, -1), torch.stack(parts, 1), torch.cat([*parts, rows.new_empty(0)], -1)])
        expect(torch.stack([rows[0, 0, 0], rows[3, 1, 2]]))
    expect.raises(lambda: torch.stack(parts, 3))
    expect.raises(lambda: torch.stack([rows[0], rows[0, :1]]))


def test_filling_a_buffer_row_by_row(expect):
    buffer, value = torch.zeros(3, 2), torch.randn(2, dtype=torch.float64, requires_grad=True)
    buffer[0], buffer[-1] = value, value * 2
    buffer[1] = buffer[0]
    expect([buffer, torch.autograd.grad(buffer.sum(), value)])
    expect.raises(lambda: buffer.__setitem__(3, value))


def test_rolling_keeps_channels_last_only_if_both_parts_do(device, expect):
    image = torch.arange(48.0).view(2, 3, 4, 2).to(device).permute(0, 3, 1, 2).requires_grad_()
    results = [image.roll((5, -1, 2), (3, 2, -1)), image.roll(3, 2), image.roll(1, 0), image[..., ::2].roll(7)]
    (gradient,) = torch.autograd.grad(results[0], image, image.detach())
    expect([*results, gradient.contiguous()])


@pytest.mark.parametrize(("dtype", "channels"), [(torch.uint8, 3), (torch.float32, 2)])
def test_flipping_long_rows_of_pixels(dtype, channels):
    pixels = torch.arange(9 * 4115 * channels).view(9, 4115, channels).remainder(251).to(dtype)
    assert pixels[:, 2:].permute(2, 0, 1).flip(1, 2).permute(1, 2, 0).tolist() == pixels.numpy()[::-1, :1:-1].tolist()
