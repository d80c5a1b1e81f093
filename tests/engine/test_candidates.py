"""Every candidate that this machine supports, forced by name. The run's summary lists the others."""

import functools
import importlib
import re
from unittest import mock

import pytest

import torch
from torch.nn import functional
from torchless.core.ops.attention_passes import extended_attention
from torchless.core.routes import selection
from torchless.core.tensor import devices
from torchless.engine.backends.cpu.cpu_device import CpuDevice
from torchless.engine.codegen import llvm

FOLDERS = "cpu", "nvidia", "amd", "metal", "gpu", "common"
TOLERANCES = {
    torch.float32: 3e-5,
    torch.float16: 3e-3,
    torch.bfloat16: 2e-2,
    torch.complex64: 3e-5,
    torch.float64: 1e-12,
}


def with_gradients(function):
    def both(*operands):
        result = function(*(operand.requires_grad_() for operand in operands))
        weights = torch.arange(result.numel()).remainder(7).sub(3).view(result.shape).to(result)
        return torch.cat(
            [each.flatten() for each in (result, *torch.autograd.grad(result, operands, weights))]
        ).detach()

    return both


def conv(**options):
    return lambda input, *weights: getattr(functional, f"conv{input.ndim - 2}d")(input, *weights, **options)


def dequantised(x, codes, scales):
    codes = torch.tensor(codes.mul(20).round().to("cpu", torch.int8).numpy()).to(x.device)
    return functional.linear(x, (codes.view(-1, 32).to(x.dtype) * scales).view(len(codes), -1))


def in_bytes(a, b):
    a, b = (each.mul(30).round().clamp(-128, 127) for each in (a, b))
    return a @ b.T if a.dtype is torch.float64 else torch._int_mm(a.to(torch.int8), b.to(torch.int8).T)


def resized_bytes(x):
    """Doubling has exact weights, so it is the same in fixed point."""
    x = x.mul(4).round().add(8).clamp(0, 15).mul(16)
    return functional.interpolate(x if x.dtype is torch.float64 else x.to(torch.uint8), scale_factor=2, mode="bilinear")


def in_float8(a, b):
    (a, b), one = (each.to(torch.float8_e4m3fn) for each in (a.float(), b.float())), torch.ones((), device=a.device)
    return torch._scaled_mm(a, b.T, one, one, out_dtype=torch.float32)


def in_groups(rows, matrices):
    """One group is empty, and the last row is in none."""
    return functional.grouped_mm(rows, matrices.mT, offs=torch.tensor([2, 2, 3, 3], dtype=torch.int32))


def lstm(x, state, *weights):
    layer = torch.nn.LSTM(4, 6, bias=False, device="meta")
    named = dict(zip(("weight_ih_l0", "weight_hh_l0"), weights, strict=True))
    return torch.func.functional_call(layer, named, (x, (state, state)))[0]


def in_window(query, key, value):
    """With ALiBi and a soft cap. The first queries see no key."""
    spans = (torch.arange(query.shape[-2])[:, None] + torch.tensor([-40, -20, -25])).to(query.device, torch.int32)
    slopes = torch.tensor([0.1, 0.02], device=query.device).view(2, 1, 1)
    return extended_attention(query, key, value, None, spans, slopes, softcap=2.0)[0]


F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
attend = functional.scaled_dot_product_attention
CONVOLUTIONS = [
    (conv(padding=1), F32, (2, 8, 9, 11), (19, 8, 3, 3)),
    (conv(padding=(1, 2), stride=2, groups=2), F32, (1, 16, 11, 8), (6, 8, 3, 2)),
    (conv(padding=1, groups=5), F32, (2, 5, 7, 9), (5, 1, 3, 3)),
    (conv(), F32, (2, 7, 12, 12), (9, 7, 1, 1)),
    (lambda x, weight: conv()(x.permute(0, 3, 1, 2), weight), F32, (2, 12, 12, 7), (9, 7, 1, 1)),
    (conv(padding=1), BF16, (1, 8, 9, 11), (8, 8, 3, 3)),
    (conv(padding=1), F16, (1, 8, 9, 11), (8, 8, 3, 3)),
    (conv(padding=1), torch.float64, (1, 8, 9, 11), (8, 8, 3, 3)),
]
CASES = {
    "matmul": [
        (functional.linear, F32, (37, 131), (70, 131), (70,)),
        (functional.linear, BF16, (37, 64), (96, 64), (96,)),
        (with_gradients(functional.linear), BF16, (70, 98), (96, 98)),
        (functional.linear, F16, (37, 72), (70, 72)),
        (lambda a, b: a[..., ::2] @ b, F32, (2, 19, 42), (2, 21, 35)),
        (lambda a, b: a.mT @ b, F32, (2, 21, 35), (2, 21, 1)),
        (torch.matmul, torch.complex64, (9, 11), (11, 13)),
        (torch.matmul, torch.float64, (37, 21), (21, 70)),
        (lambda a, b: a @ b.mT, F32, (5, 9, 3), (5, 4, 3)),
        (in_window, F32, (2, 150, 16), (1, 99, 16), (1, 99, 8)),
    ],
    "grouped matmul": [(in_groups, dtype, (4, 37), (4, 7, 37)) for dtype in (F32, BF16)],
    "int8 matmul": [(in_bytes, F32, (37, 131), (70, 131)), (in_bytes, F32, (37, 80), (72, 80))],
    "float8 matmul": [(in_float8, F32, (37, 80), (70, 80))],
    "scaled matmul": [(in_float8, F32, (37, 80), (80, 80))],
    "quantised matmul": [(dequantised, F32, (rows, 512), (129, 512), (129 * 16, 1)) for rows in (2, 37)],
    "fprop": [*CONVOLUTIONS, (conv(padding=1), F32, (1, 3, 4, 6, 7), (5, 3, 2, 3, 3), (5,))],
    "dgrad": [(with_gradients(function), *rest) for function, *rest in CONVOLUTIONS[:3]],
    "attention": [
        (functools.partial(attend, is_causal=True), F32, *[(2, 70, 24)] * 3),
        (lambda *given: attend(*given[:3], given[3] > -1), F16, (2, 21, 16), (2, 70, 16), (2, 70, 8), (21, 70)),
        (in_window, F32, (2, 150, 16), (1, 99, 16), (1, 99, 8)),
    ],
    "attention backward": [
        (with_gradients(in_window), F32, (2, 150, 16), (1, 99, 16), (1, 99, 8)),
        (with_gradients(attend), F16, *[(1, 515, 8)] * 3),
        (with_gradients(functools.partial(attend, is_causal=True)), F32, (1, 515, 72), (1, 515, 72), (1, 515, 136)),
    ],
    "recurrence": [(with_gradients(lstm), F32, (5, 3, 4), (1, 3, 6), (24, 4), (24, 6))],
    "group statistics": [
        (lambda x: functional.group_norm(x.permute(0, 3, 1, 2) + 9, 4), F32, shape)
        for shape in ((2, 9, 11, 24), (1, 3, 2, 4))
    ],
    "resampling": [(resized_bytes, F32, (2, 3, 37, 41))],
    "routine": [(lambda a, b: torch.linalg.solve(a + 8 * torch.eye(4, device=a.device), b), F32, (5, 4, 4), (5, 4, 2))],
    "fft": [(lambda x: torch.fft.irfft(torch.fft.fft(torch.fft.rfft(x))), F32, (9, 22))],
}
CASES |= {"wgrad": CASES["dgrad"], "recurrence backward": CASES["recurrence"]}
EVERY = [
    pytest.param(folder, candidate, id=f"{folder}: {candidate.name}")
    for folder in FOLDERS
    for candidate in importlib.import_module(f"torchless.core.backends.{folder}").CANDIDATES
]


@functools.cache
def operands_and_result(kind, at):
    """The result is the CPU's in double precision, which the op tests compare with PyTorch's."""
    function, dtype, *shapes = CASES[kind][at]
    operands = [
        torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape))) for shape in shapes
    ]
    return operands, function(*[each.to(torch.promote_types(dtype, torch.float64), copy=True) for each in operands])


@pytest.mark.parametrize(("folder", "candidate"), EVERY)
def test_a_forced_candidate_is_right(folder, candidate, device):
    backend = devices.backend(torch.empty(0, device=device).device)
    if not any(candidate is each for each in selection.candidates(backend)):
        pytest.skip(f"not run on {backend.backend}: the candidates of {folder}")
    kind, solved = type(candidate), 0
    for at, (function, dtype, *_) in enumerate(CASES[candidate.kind]):
        if candidate.is_tuned and solved:  # each takes seconds to compile, and `every_candidate.py` has more
            break
        operands, wanted = operands_and_result(candidate.kind, at)
        with (
            selection.forced(backend, candidate.name),
            mock.patch.object(kind, "build", autospec=True, side_effect=kind.build) as build,
        ):
            got = function(*[each.to(device, copy=True) for each in operands]).cpu()
        solved += any(call.args[0] is candidate for call in build.call_args_list)
        tolerance = TOLERANCES[F16 if candidate.uses_tf32 else dtype]
        assert (got - wanted).abs().max() <= tolerance * wanted.abs().max(), f"case {at}"
    if not solved:
        assert candidate.is_tuned or re.search("AMX|dot matmul", candidate.name), "no case is for this candidate"
        pytest.skip(f"not run on {backend.backend}: {candidate.name}")


@pytest.mark.skipif(not llvm.multiplies_bfloat16(), reason="test_instruction_sets.py emulates such a CPU")
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (functional.linear, [(3, 50, 128), (96, 128), (96,)]),
        (functional.linear, [(300, 128), (8, 128)]),
        (torch.matmul, [(3, 50, 70), (3, 70, 90)]),
        (conv(), [(2, 64, 9, 9), (80, 64, 1, 1)]),
        (conv(stride=2), [(1, 16, 21, 21), (64, 16, 3, 3)]),
    ],
    ids=["linear", "low rank", "batched", "1x1", "strided"],
)
def test_bfloat16_products_of_training_are_not_widened(function, shapes):
    units, plan = [], CpuDevice.plan

    def noting(device, name, key, *others, **options):
        units.extend(re.findall(r"blas_tiles|correlate_panels|dot_blocks|(?<='unit', ')[^']+", key))
        return plan(device, name, key, *others, **options)

    operands = [torch.randn(shape, dtype=BF16) for shape in shapes]
    with mock.patch.object(CpuDevice, "plan", noting):
        got = with_gradients(function)(*operands)
    assert len(units) >= 3 and {*units} <= {"bf16 dot", "amx"}
    wanted = with_gradients(function)(*[each.detach().double() for each in operands])
    assert (got - wanted).abs().max() <= TOLERANCES[BF16] * wanted.abs().max()


def test_names_are_distinct():
    for families in (("cpu",), ("nvidia", "gpu"), ("amd", "gpu"), ("metal", "gpu")):
        names = [each.name for each in selection.candidates(mock.Mock(kernel_families=families))]
        assert len(set(names)) == len(names)
