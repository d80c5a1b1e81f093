"""Reductions, scans, norms and finite differences."""

import math
import pickle

import pytest

import torch

NAN, INF = math.nan, math.inf

DIFFERENTIABLE = {
    "sum": lambda x: x.sum((0, 2), keepdim=True),
    "mean": lambda x: x.transpose(0, 2).mean(1),
    "prod": lambda x: x.prod(1),
    "prod_with_zeros": lambda x: x.relu().prod(2),
    "amax_ties": lambda x: x.clamp(max=0.5).amax(-1),
    "max_dim": lambda x: x.max(1).values,
    "min_all": lambda x: x.min(),
    "var": lambda x: x.var((0, 1), correction=0),
    "std": lambda x: x.std(False),
    "logsumexp": lambda x: x.logsumexp(2),
    "norm": lambda x: x.norm(dim=1),
    "norm_3": lambda x: torch.linalg.vector_norm(x, 3, (0, 2)),
    "norm_inf": lambda x: torch.linalg.norm(x, INF, (1, 2)),
    "cumsum": lambda x: x.cumsum(1),
    "cumprod_with_zeros": lambda x: x.relu().cumprod(2),
    "cummax": lambda x: x.cummax(2).values,
    "logcumsumexp": lambda x: x.logcumsumexp(2),
    "cdist": lambda x: torch.cdist(x, x.flip(0)),
    "renorm": lambda x: x.renorm(2, 1, 3.0),
    "corrcoef": lambda x: x[0].corrcoef(),
    "diff": lambda x: x.diff(2, prepend=x[..., :1]),
    "trapezoid": lambda x: torch.trapezoid(x, x[0, 0]),
    "gradient": lambda x: torch.gradient(x, spacing=0.5, dim=2, edge_order=2)[0],
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_value_and_gradient(name, expect):
    x = torch.randn(2, 3, 5, requires_grad=True)
    result = DIFFERENTIABLE[name](x)
    expect(result)
    expect(torch.autograd.grad(result, x, torch.randn(result.shape)), strides=False)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_meta_gives_the_shape_and_dtype(name):
    real, meta = (DIFFERENTIABLE[name](torch.ones(2, 3, 5, device=device)) for device in ("cpu", "meta"))
    assert (meta.shape, meta.dtype, meta.device.type) == (real.shape, real.dtype, "meta")


def test_integers_accumulate_in_int64(expect):
    large, small = torch.tensor([2**31 - 1, 1], dtype=torch.int32), torch.tensor([100, 100], dtype=torch.int8)
    expect(
        [large.sum(), large.cumsum(0), small.prod(), small.cumprod(0), (small > 0).sum(), small.sum(dtype=torch.int8)]
    )


def test_nan_wins_and_then_the_first_of_equals(device, expect):
    x = torch.tensor([[1, NAN, 2, NAN], [NAN, 1, 2, 0], [3, 0, 3, 0], [-INF] * 4], device=device)
    expect([x.max(), x.max(1), x.min(1), x.argmax(), x.argmin(0), x.cummax(1), x.cummin(1)])


def test_logsumexp_of_infinities(expect):
    x = torch.tensor([[-INF, -INF], [INF, 1], [1000, 1000]])
    expect([x.logsumexp(1), x.logcumsumexp(1)])


def test_nan_skipping_reductions(expect):
    x = torch.tensor([[1, NAN, 2], [NAN, NAN, NAN]])
    expect([x.nansum(1), x.nanmean(1), x.count_nonzero()])


def test_a_long_sum_stays_accurate(device, expect):
    tenths = torch.full((10_000_019,), 0.1, device=device)
    expect([tenths.sum(), tenths.mean(), tenths[:300_000].view(-1, 30).sum(0)], rtol=5e-6, atol=0)


def test_columns_with_infinities(device, expect):
    expect(torch.tensor([[INF, 1, INF], [1, -INF, -INF], [1, 1, 1]], device=device).sum(0))


def test_long_rows(device, expect):
    x = torch.rand(2, 50_257).to(device)
    expect([x.argmax(1), x.argmin(), x.var(1), x.cummax(1).indices[:, ::5000], (x > 0.5).cumsum(1)[:, ::5000]])
    expect(x.cumsum(1)[:, ::5000])


def test_the_cpu_keeps_running_results_in_double_precision(expect):
    betas = torch.arange(1, 1001) / 50_000
    expect([(1 - betas).cumprod(0)[::50], betas.cumsum(0)[::50]], rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_is_rounded_once(dtype, expect):
    x = torch.full((4000,), 300.0, dtype=dtype)
    x[::2] = 100
    expect([x.mean(), x.var(), x.norm(), (x / 256).sum(), (x / 256).cumsum(0)[-1]], rtol=0, atol=0)


def test_variances_neither_overflow_nor_underflow(device, expect):
    x = torch.randn(6, 300) * torch.tensor([1e-30, 1e-20, 1e19, 1e30, 1, 1])[:, None]
    x[4, 0], x[5, 7] = 1e20, 1e20
    x = x.to(device).requires_grad_()
    expect([x.std(1), x.var(1)[2:], x.std(), x.std(0)[:9], torch.var_mean(x[4:], 1)], rtol=1e-5, atol=0)
    expect(torch.autograd.grad(x.std(1).sum(), x)[0][:, :9])
    expect([x.bfloat16().std(1), torch.complex(x[2], x[4]).std()], atol=0)


def test_the_mean_beside_a_variance_does_not_overflow(device, expect):
    x = torch.tensor([[3e38, 2e38, 3e38], [3e38, -3e38, 3e38], [1, INF, 2], [1, NAN, 2]], device=device)
    expect(torch.std_mean(x[:2], 1, correction=0))
    expect(x[2:].var(1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_equal_values_have_no_variance(dtype, device, expect):
    x = torch.tensor([0.1, -9999.9, 1e30], dtype=dtype).repeat(777, 1).to(device).requires_grad_()
    expect([torch.std_mean(x, 0), torch.autograd.grad(x.std(0).sum(), x)[0][0]], rtol=0, atol=0)


def test_norms_at_the_ends_of_the_range(expect):
    expect(torch.linalg.vector_norm(torch.tensor([2e19, 3e19]), -2))
    z = torch.tensor([[0, 0], [1e-30j, 1e-30], [3, 4j]], requires_grad=True)
    expect([torch.autograd.grad(z.norm(dim=1).sum(), z), z / INF])


def test_batch_statistics_of_huge_values(expect):
    x = (torch.randn(4, 3, 10) * 1e20)[..., ::2]
    expect(torch.nn.functional.batch_norm(x, None, None, training=True), strides=False)


REDUCTIONS_WITHOUT_SCRATCH = {
    "argmax": lambda x: x.argmax(),
    "argmin_of_every_other": lambda x: x[::2].argmin(),
    "max_of_columns": lambda x: x[2:].view(-1, 3).max(0).indices,
    "std": lambda x: x.std(),
    "norm": lambda x: x.norm(3),
    "logsumexp": lambda x: x.logsumexp(0),
    "nansum": lambda x: x.nansum(),
    "bincount": lambda x: x.view(torch.uint8).bincount(),
}


@pytest.mark.parametrize("shared", [False, True], ids=["own", "shared_with_numpy"])
@pytest.mark.parametrize("name", REDUCTIONS_WITHOUT_SCRATCH)
def test_a_reduction_stores_nothing_of_its_inputs_size(name, shared):
    from torchless.engine.backends.cpu.cpu_device import host

    x = torch.zeros(12_000_005, dtype=torch.bfloat16)
    x[8] = 1
    x = torch.from_numpy(x.view(torch.int16).numpy()).view(torch.bfloat16) if shared else x
    host.memory.peak_allocated = before = host.memory.allocated
    REDUCTIONS_WITHOUT_SCRATCH[name](x).tolist()
    assert host.memory.peak_allocated - before < x.numel()


def test_reductions_of_a_conjugate_view_of_shared_memory(expect):
    z = torch.from_numpy(torch.complex(*torch.randint(9, (2, 9001)).float()).numpy()).conj()
    expect([z.count_nonzero(), z.equal(z.clone()), z.imag.nansum(), z.imag.argmax(), torch.var_mean(z)])


def test_long_tallies_are_taken_in_pieces(expect):
    x = (torch.arange(2_100_001) % 7).to(torch.uint8)
    expect([x.bincount(), x.bincount(x.double()), x.float().histc(5), x.flip(0).argmax(), x[1:].argmin()])


def test_complex_values(expect):
    z = torch.randn(3, 4, dtype=torch.complex64)
    expect([z.mean(0), z.prod(1), z.cumprod(0), z.var(1), z.norm(), z.logsumexp(0)])


def test_empty_and_zero_dimensional_tensors(expect):
    empty, scalar = torch.empty(0, 2), torch.tensor(2.0)
    expect([empty.sum(0), empty.mean(0), empty.prod(), empty.all(), empty.any(0), empty.amax(1), empty.norm()])
    expect([empty.cumsum(0), empty.logsumexp(0), scalar.sum(0), scalar.max(-1), scalar.cumsum(0), scalar.argmax()])


def test_any_and_all(expect):
    x = torch.tensor([[0, 2], [0, 0]], dtype=torch.uint8)
    expect([x.any(1), x.all(), x.bool().any(()), torch.equal(x, x.float()), x.equal(x[0]), x.allclose(x)])


def test_bad_arguments(expect):
    x = torch.ones(2, 3)
    expect.raises(lambda: torch.empty(0).max())
    expect.raises(lambda: torch.empty(0, 2).argmax(0))
    expect.raises(lambda: x.sum(2))
    expect.raises(lambda: x.sum((0, 0)))
    expect.raises(lambda: x.long().mean())
    expect.raises(lambda: x.long().std())
    expect.raises(lambda: x.long().norm())
    expect.raises(lambda: torch.aminmax(x, dim=0, out=(torch.empty(3), torch.empty(3, dtype=torch.float64))))


def test_named_results(expect):
    result = torch.max(torch.tensor([[1.0, 3.0]]), axis=1, out=(torch.empty(0), torch.empty(0, dtype=torch.int64)))
    expect([result.values, result.indices, hasattr(result, "_fields")])
    expect(repr(pickle.loads(pickle.dumps(torch.return_types.topk((1, 2))))))


def test_masked_reductions(expect):
    x, mask = torch.randn(3, 4), torch.tensor([True, False, True, True])
    reductions = torch.masked.mean, torch.masked.var, torch.masked.amax, torch.masked.prod, torch.masked.softmax
    expect([reduce(x, 1, mask=mask) for reduce in reductions])


def test_extremes_of_long_rows(device, expect):
    """Intel's OpenCL compiler once made 0 of each."""
    logits, counts = torch.randn(2, 50257).to(device), torch.randint(5, 100, (2, 1000)).to(device)
    expect([logits.argmax(1), counts.amin(1), (-counts).amax(1), counts.T.contiguous().amin(0)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool], ids=str)
def test_extremes_of_rows_that_lie_in_any_order(dtype, expect):
    x = (torch.randn(3, 4, 37) * 2).abs().round().to(dtype)
    expect([x.max(2), x.min(1, keepdim=True), x.permute(2, 0, 1).min(0), x[:, :1].max(1)])


def test_logsumexp_of_rows_that_are_not_finite(expect):
    x = torch.tensor([[-INF, -INF, -INF], [INF, 1, -INF], [NAN, INF, 0], [1000, 999, -INF]])
    expect([x.logsumexp(1), x.t().logsumexp(0, keepdim=True), x.half().logsumexp(0)])


@pytest.mark.parametrize("shape", [(20011, 3), (2, 8192, 2, 3)])
def test_many_short_rows_reduce_to_one(shape, expect):
    x, dims = torch.rand(shape), (0,) if len(shape) == 2 else (0, 1)
    expect(
        [
            x.mean(dims),
            x.amin(dims, keepdim=True),
            (x * 100).long().sum(dims),
            (x > 1e-5).all(dims),
            x.sum(dims[-1])[:4],
        ]
    )


def test_large_softmax_over_a_strided_dimension(expect):
    x = torch.randn(4, 3, 700)
    for result in (x.transpose(1, 2).log_softmax(1), x.view(4, 700, 3).softmax(1), x.view(700, 12).t().softmax(1)):
        expect([result.stride(), result.flatten()[::397]])


def test_logcumsumexp_of_rows_that_advance_together(device, expect):
    x = torch.randn(11, 5, generator=torch.Generator().manual_seed(0))
    x[3, :2], x[9, 1] = -torch.inf, torch.inf
    expect(x.to(device).logcumsumexp(1))
