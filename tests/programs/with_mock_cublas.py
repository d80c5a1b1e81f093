"""Tests for pytest on the mock CUDA driver, with MOCK_CUDA_CUBLAS set."""

import ctypes
import gc

import pytest
from tinygrad.runtime.ops_cuda import cuda

import torch
from torch.nn import functional
from torchless.core.backends.nvidia import cublas
from torchless.core.primitives import settings
from torchless.engine.runtime.totals import totals

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


class Library(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int) for name in ("refuses", "calls", "calls_with_gelu", "calls_with_bytes", "descriptors")),
        ("tanh_error", ctypes.c_double),
    )


def forget():
    settings.forget_routes(), cublas._plan.cache_clear(), cublas._has_exact_gelu.cache_clear(), gc.collect()


@pytest.fixture
def library(device, monkeypatch):
    monkeypatch.setattr(cublas, "LEAST_WORK", 0)
    torch.cuda.init(), torch.manual_seed(0), forget()
    state = Library.in_dll(cuda.dll, "mock_lt")
    yield state
    state.refuses = state.tanh_error = 0


def counts(*shape, dtype=torch.float16):
    return torch.randint(-3, 4, shape).to(dtype)


def calls_for(library, function, *operands, counter="calls"):
    """Of the library, once its trial is over. The result must be the CPU's."""
    moved = [each.cuda() for each in operands]
    function(*moved)
    before = getattr(library, counter)
    torch.testing.assert_close(function(*moved).cpu(), function(*operands))
    return getattr(library, counter) - before


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_a_linear_layer_is_one_call(dtype, library):
    operands = (counts(*shape, dtype=dtype) for shape in ((2, 19, 24), (40, 24), (40,)))
    assert calls_for(library, functional.linear, *operands) == 1


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda a, b: a.mT @ b, [(3, 21, 19), (3, 21, 23)]),
        (lambda a, b: a[:, 3:27] @ b[1:], [(19, 40), (25, 23)]),
        (lambda x, weight, bias: functional.linear(x, weight, bias[1:]), [(19, 24), (40, 24), (41,)]),
        (lambda a, b: a.expand(2, -1, -1) @ b, [(19, 24), (2, 24, 40)]),
    ],
    ids=["odd batches", "unaligned operands", "unaligned bias", "broadcast"],
)
def test_views_reach_it_within_its_rules(function, shapes, library):
    assert calls_for(library, function, *(counts(*shape) for shape in shapes)) == 1


def test_a_shape_without_an_algorithm_takes_our_tiles(library):
    library.refuses = 1
    assert calls_for(library, functional.linear, counts(19, 24), counts(40, 24), counts(40)) == 0


@pytest.mark.parametrize(("k", "calls"), [(24, 1), (22, 0)])
def test_int8(k, calls, library):
    a, b = (torch.randint(-128, 128, (rows, k), dtype=torch.int8) for rows in (19, 40))
    assert calls_for(library, lambda a, b: torch._int_mm(a, b.T), a, b, counter="calls_with_bytes") == calls


@pytest.mark.parametrize(
    ("first", "second", "by_row", "dtype", "calls"),
    [
        (E4M3, E4M3, False, torch.bfloat16, 1),
        (E5M2, E4M3, False, torch.float32, 1),
        (E4M3, E5M2, True, torch.bfloat16, 1),
        (E5M2, E5M2, False, torch.bfloat16, 0),
    ],
)
def test_float8(first, second, by_row, dtype, calls, library):
    def scaled(a, b, scales, bias):
        pair = (scales[:19, None], scales[None]) if by_row else (scales[1], scales[4])
        return torch._scaled_mm(a, b.T, *pair, bias, out_dtype=dtype)

    operands = counts(19, 48, dtype=first), counts(32, 48, dtype=second), torch.arange(32) / 4, counts(32, dtype=dtype)
    assert calls_for(library, scaled, *operands, counter="calls_with_bytes") == calls


def gelu(x):
    return functional.gelu(x, approximate="tanh")


@pytest.mark.parametrize(
    ("after", "tanh_error", "fused"),
    [
        (gelu, 0, 1),
        (lambda x: torch.cat([x.new_ones(2, 19, 8), gelu(x)], -1), 0, 1),
        (gelu, 2**-11, 0),
        (functional.gelu, 0, 0),
        (lambda x: gelu(x.mT.contiguous()), 0, 0),
        (lambda x: torch.stack([gelu(x), x]), 0, 0),
    ],
    ids=["alone", "into a cat", "coarse tanh", "erf", "transposed", "read twice"],
)
def test_a_replay_leaves_gelu_to_an_epilogue_that_is_exact(after, tanh_error, fused, library):
    def layer(*operands):
        return after(functional.linear(*operands))

    library.tanh_error, replaying = tanh_error, torch.compile(layer, mode="reduce-overhead")
    for _ in range(6):
        operands, before = (counts(2, 19, 24) / 8, counts(40, 24), counts(40)), library.calls_with_gelu
        torch.testing.assert_close(replaying(*[each.cuda() for each in operands]).cpu(), layer(*operands))
    assert library.calls_with_gelu - before == fused


def test_its_calls_keep_their_place_between_the_drivers_graphs(library):
    def layers(x, weight, bias):
        for flips in (8, 9, 10):  # enough launches for a graph on each side of a call
            for _ in range(flips):
                x = x.cumsum(-1).remainder(5) - 2
            x = functional.linear(x, weight, bias) if flips < 10 else x
        return x

    operands, graph = [counts(*shape).cuda() for shape in ((19, 24), (24, 24), (24,))], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = layers(*operands)
    for _ in range(4):
        fresh, calls, graphs = [counts(*each.shape) for each in operands], library.calls, totals.graph_launches
        torch._foreach_copy_(operands, [each.cuda() for each in fresh])
        graph.replay()
        assert result.cpu().equal(layers(*fresh))
    assert (library.calls - calls, totals.graph_launches - graphs) == (2, 3)


def test_descriptors_are_destroyed_with_their_plans(library):
    before = library.descriptors
    counts(23, 24).cuda() @ counts(24, 56).cuda()
    held = library.descriptors
    forget()
    assert library.descriptors <= before < held
