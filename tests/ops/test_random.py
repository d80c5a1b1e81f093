"""The CPU stream is PyTorch's, value for value; a GPU's is seeded, repeatable and well distributed."""

import copy
import pickle
import zlib

import pytest
from environments import run_python

import torch

FLOATS = ["float32", "float64", "float16", "bfloat16"]
SAMPLERS = {
    "rand": lambda dtype: torch.rand(3000, dtype=dtype)[::97],
    "uniform": lambda dtype: torch.empty(4, 5, dtype=dtype).t().uniform_(-0.3, 1.7),
    "few normals": lambda dtype: [torch.randn(count, dtype=dtype) for count in (3, 1, 4, 5)],
    "blocks of normals": lambda dtype: [torch.randn(count, dtype=dtype) for count in (16, 21)],
    "several chunks": lambda dtype: torch.randn(70_003, dtype=dtype)[-20:],
    "strided normals": lambda dtype: torch.zeros(6, 8, dtype=dtype)[:, ::2].t().normal_(2, 3),
    "normal": lambda dtype: torch.normal(torch.ones(2, 1, dtype=dtype), torch.full((9,), 2.0, dtype=dtype)),
    "exponential": lambda dtype: torch.empty(9, dtype=dtype).exponential_(2),
    "cauchy": lambda dtype: torch.empty(9, dtype=dtype).cauchy_(1, 2),
    "log normal": lambda dtype: torch.empty(19, dtype=dtype).log_normal_(0.5, 0.25),
    "geometric": lambda dtype: torch.empty(9, dtype=dtype).geometric_(0.2),
    "bernoulli": lambda dtype: [
        torch.bernoulli(torch.rand(20, dtype=dtype)),
        torch.empty(20, dtype=dtype).bernoulli_(0.3),
    ],
    "whole floats": lambda dtype: torch.empty(5, dtype=dtype).random_(),
    "multinomial": lambda dtype: [torch.multinomial(torch.rand(2, 9, dtype=dtype), count) for count in (1, 4)],
}
OTHERS = {
    "complex": lambda: [torch.randn(9, dtype=torch.complex64), torch.rand(3, dtype=torch.complex128)],
    "randint": lambda: [torch.randint(-5, high, (6,)) for high in (9, 2**28 - 6, 2**28, 2**40)],
    "unbounded": lambda: [torch.empty(4, dtype=dtype).random_() for dtype in (torch.bool, torch.int32, torch.int64)],
    "all 64 bits": lambda: torch.empty(4, dtype=torch.int64).random_(-(2**63), None),
    "randperm": lambda: [torch.randperm(count) for count in (0, 1, 30)],
    "with replacement": lambda: torch.multinomial(torch.rand(2, 500), 12, replacement=True),
    "channels last": lambda: torch.randn_like(torch.empty(1, 3, 3, 2, memory_format=torch.channels_last)),
    "poisson": lambda: torch.poisson(torch.tensor([0.0, 0.5, 3.0, 9.0, 10.0, 77.0, 1e4]).repeat(4)),
    "gamma": lambda: torch._standard_gamma(torch.tensor([0.0, 0.1, 0.9, 1.0, 2.5, 300.0]).repeat(4)),
    "dirichlet": lambda: torch._sample_dirichlet(torch.tensor([[0.1, 0.9, 4.0], [1.0, 1.0, 1.0]])),
    "meta draws nothing": lambda: torch.randn(40, device="meta").shape,
}


@pytest.mark.parametrize("dtype", FLOATS)
def test_float_samplers_follow_the_stream(dtype, expect):
    for sample in SAMPLERS.values():
        expect(sample(getattr(torch, dtype)))
    expect(torch.randint(1000, (3,)))


@pytest.mark.parametrize("name", OTHERS)
def test_other_samplers_follow_the_stream(name, expect):
    expect([OTHERS[name](), torch.randint(1000, (3,))])


FILLS = {
    "truncated": lambda x: torch.nn.init.trunc_normal_(x, a=-1, b=1),
    "randn": lambda x: torch.randn(x.shape, out=x),
    "rand": lambda x: torch.rand(x.shape, out=x),
    "randint": lambda x: torch.randint(9, x.shape, out=x),
    "normal": lambda x: torch.normal(1.0, 2.0, x.shape, out=x),
    "normal around tensor": lambda x: torch.normal(x.clone(), 2.0, out=x),
    "bernoulli": lambda x: torch.bernoulli(torch.full(x.shape, 0.5), out=x),
    "rrelu": lambda x: torch.rrelu(x, training=True),
}


@pytest.mark.parametrize("name", FILLS)
def test_fills_follow_the_dtype_and_strides_of_their_target(name, expect):
    for view in (lambda x: x, lambda x: x.t(), lambda x: x[:, ::2]):
        base = torch.full((5, 8), -7.0, dtype=torch.float64)
        expect([FILLS[name](view(base)), base])


def test_out_is_resized_and_survives_an_error(expect):
    expect([torch.randn(2, 9, out=torch.empty(0, dtype=torch.float64)), torch.randperm(5, out=torch.empty(0))])
    out = torch.ones(3)
    expect.raises(lambda: torch.rand(3, out=out, dtype=torch.float64))
    expect.raises(lambda: torch.randint(5, 2, (3,), out=out))
    expect(out)


@pytest.mark.parametrize("count", [1, 7, 30_000])
def test_long_runs_of_rejection_follow_the_stream(count, expect):
    torch.randn(1)  # leaves a spare normal value
    sizes, chances = torch.rand(count, dtype=torch.float64) ** 4 * 300, torch.rand(count, dtype=torch.float64)
    for values in (torch.poisson(sizes), torch.binomial(sizes.round(), chances), torch._standard_gamma(sizes)):
        expect([values.sum(), values[-5:]], rtol=1e-13, atol=0)
    expect([torch.randn(1), torch.randint(1000, (3,))])


def test_rejection_draws_nothing_for_certain_outcomes(expect):
    counts, chances = torch.tensor([0.0, 5, 5, -1, 40, 40]), torch.tensor([0.3, 0, 1, 0.9, 1.5, 0.5])
    expect([torch.binomial(counts, chances), torch.poisson(torch.zeros(3)), torch.poisson(torch.ones(0))])
    expect(torch.randint(1000, (3,)))
    expect.raises(lambda: torch.poisson(torch.tensor([1.0, -1.0])))


def test_compiled_rejection_follows_the_stream(expect):
    sample = torch.compile(lambda x: torch.poisson(x * 2) + torch._standard_gamma(x), backend="eager")
    expect([sample(torch.full((4,), 6.0)) for _ in range(6)])


def test_gamma_samples_have_gradients(expect):
    shape = torch.tensor([0.3, 1.0, 2.5, 7.0, 300.0], requires_grad=True)
    torch._standard_gamma(shape).sum().backward()
    expect(shape.grad, rtol=1e-3, atol=0)  # PyTorch's own is an approximation


def test_state_has_pytorchs_bytes(expect):
    generator = torch.Generator().manual_seed(-7)
    for count in (0, 3, 620):
        torch.rand(count, generator=generator), torch.randn(count % 2, generator=generator)
        state = generator.get_state().tolist()
        expect([len(state), state[:32], sum(state[:5016]), state[5026:5044]])


def test_bad_arguments(expect):
    expect.raises(lambda: torch.randn(2, dtype=torch.int32))
    expect.raises(lambda: torch.zeros(2).uniform_(2, 1))
    expect.raises(lambda: torch.zeros(2).expand(2, 2).normal_())
    expect.raises(lambda: torch.zeros(2, requires_grad=True).normal_())
    expect.raises(lambda: torch.randint(300, (2,), dtype=torch.uint8))
    expect.raises(lambda: torch.multinomial(torch.tensor([1.0, float("nan")]), 1))
    expect.raises(lambda: torch.multinomial(torch.zeros(3), 1))
    expect.raises(lambda: torch.manual_seed(2**64))
    expect.raises(lambda: torch.Generator().set_state(torch.zeros(5056, dtype=torch.uint8)))


def test_a_generator_is_repeatable_and_leaves_the_default_alone(device):
    def draw(generator=None):
        return torch.randn(5, generator=generator, device=device).tolist()

    torch.manual_seed(1)
    first = draw()
    torch.manual_seed(1)
    generator = torch.Generator(device).manual_seed(2)
    assert draw(generator) != first
    twins = [copy.deepcopy(generator), pickle.loads(pickle.dumps(generator)), generator.clone_state()]
    assert [draw(twin) for twin in twins] == [draw(generator)] * 3
    with torch.random.fork_rng():
        draw()
    assert draw() == first
    assert draw() != first


def test_moments(device):
    torch.manual_seed(3)
    count = 40_000
    normal, uniform = torch.randn(count, device=device).cpu(), torch.rand(count, device=device).cpu()
    assert [normal.mean().item(), normal.std().item()] == pytest.approx([0, 1], abs=0.02)
    assert [uniform.mean().item(), uniform.var().item()] == pytest.approx([1 / 2, 1 / 12], abs=0.006)
    assert (normal * uniform).mean().item() == pytest.approx(0, abs=0.012)
    assert set(torch.randint(-2, 3, (count,), device=device).tolist()) == {-2, -1, 0, 1, 2}


def test_a_gpu_can_draw_the_stream_of_the_cpu(device):
    if device == "cpu":
        pytest.skip("the setting is about GPUs")
    program = """
import torch
def draws(device):
    torch.manual_seed(0)
    own = torch.rand(3, device=device, generator=torch.Generator(device).manual_seed(1))
    return own.tolist(), torch.randn(20, device=device).tolist(), torch.randperm(5, device=device).tolist()
print(draws("cuda") == draws("cpu"))
"""
    result = run_python("-c", program, TORCHLESS="1", TORCHLESS_RANDOM="cpu")
    assert result.stdout == "True\n", result.stderr


def checksum(values):
    return zlib.crc32(values.contiguous().view(torch.uint8).numpy())


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("count", [4096, 4368, 300_001])
def test_long_draws_follow_the_stream_bit_for_bit(count, dtype, expect):
    blank = torch.empty(count, dtype=getattr(torch, dtype))
    for draw in (blank.uniform_, lambda: blank.bernoulli_(0.3), lambda: torch.randperm(count)):
        expect([checksum(draw()), torch.rand(3)], rtol=0, atol=0)
    expect([blank.uniform_(-0.3, 2.7)[::9973], checksum(torch.get_rng_state()[8:5016])], strides=False)


def test_single_values_as_transforms_draw_them(expect):
    torch.manual_seed(3)
    row, counts = torch.zeros(3), torch.zeros(3, dtype=torch.int64)
    earlier = row.expand(4000, 3) + 1
    row[1].uniform_(-0.3, 1.7), counts[2:].random_(-5, 1000)
    expect([row, counts, earlier[0], row._version, torch.randperm(5), torch.randperm(1), torch.rand(1)])


@pytest.mark.parametrize("weights", [[1.0, -1.0], [1.0, float("inf")], [0.0, -0.0], [[1.0, 2.0], [0.0, 0.0]]], ids=str)
def test_weights_that_are_no_distribution(weights, expect):
    expect.raises(lambda: torch.tensor(weights).multinomial(1))
