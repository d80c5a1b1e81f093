"""Runs each kernel that the GPU's back end offers, and compares it with the CPU. Sizes suit an emulator.

    python tests/executors/every_candidate.py [WORD ...]   # only the cases whose names have one of the words

A word with "head" in it chooses among other cases: attention at every head size, as in 'head 160'.
Exits with 1 on a mismatch. The other programs in this folder call it, on a device that they have set up.
"""

import functools
import itertools
import sys
import time
from unittest import mock

import torch
from torch.nn import functional
from torchless.core.backends.gpu.tiled import has_arithmetic
from torchless.core.lazy import plans
from torchless.core.ops.attention_passes import extended_attention
from torchless.core.primitives import selection
from torchless.core.routes.problems import Attention, Matmul
from torchless.core.routes.selection import candidates, forced
from torchless.core.tensor.layout import packed
from torchless.engine.backends import discovery
from torchless.engine.runtime.device import OutOfResources
from torchless.extensions.attention.calls import Call, Window

TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
HEAD_SIZES = 40, 64, 80, 96, 128, 160, 256
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2), (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
BYTES = {"int8 matmul": [torch.int8], "float8 matmul": [pair[0] for pair in FLOAT8]}


def matmul(candidate, turn):
    """Over a tile in each direction. In turn: whole chunks along k, odd sizes with split-K, chunks across."""
    m, n, k = candidate.tiles[:3] if hasattr(candidate, "tiles") else (32, 32, 16)
    extra = 3 if turn % 3 == 1 else 8
    m, n, k = m + extra, n + extra, k * (1 + (turn % 3 != 2)) + extra

    def function(a, b, bias):
        return torch.addmm(bias, *((a.view(k, m).T, b.view(k, n)) if turn % 3 == 2 else (a, b.T)))

    return function, 1 + turn % 3 % 2, (m, k), (n, k), (n,)


def _in_bytes(candidate, turn, dtypes, multiply):
    """In turn: k-major operands; split-K, and a misaligned `a`; a `b` that is not k-major."""
    m, n, k = candidate.tiles.m + 3, candidate.tiles.n + (3 if turn % 3 == 1 else 8), candidate.tiles.k + 16

    def function(a, b):
        device, (a, b) = (
            a.device,
            (each.cpu().mul(30).round().clamp(-128, 127).to(kind) for each, kind in zip((a, b), dtypes)),
        )
        a, b = a.to(device)[turn % 3 % 2 :][: m * k].view(m, k), b.to(device)
        b = b.view(k, n) if turn % 3 == 2 else b.T
        return a.double() @ b.double() if device.type == "cpu" else multiply(a, b)

    return function, 1 + turn % 3 % 2, (m * k + 1,), (n, k)


def int8_matmul(candidate, turn):
    return _in_bytes(candidate, turn, [torch.int8] * 2, torch._int_mm)


def float8_matmul(candidate, turn):
    def multiply(a, b):
        return torch._scaled_mm(a, b, *[torch.ones((), device=a.device)] * 2, out_dtype=torch.float32)

    pair = FLOAT8[takes(candidate, FLOAT8[1][0])]
    return _in_bytes(candidate, turn, (pair[turn % 3 == 1], pair[turn % 3 == 2]), multiply)


def fprop(candidate, turn):
    """In turn: a channels-last input and result, odd sizes with split-K, and whole chunks of pixels."""
    side, filters = int(candidate.tiles.n**0.5) + 1, candidate.tiles.m + (3 if turn % 3 == 1 else 8)
    width, format = 16 if turn % 3 == 2 else side, torch.contiguous_format if turn % 3 else torch.channels_last

    def function(x, *parameters):
        return functional.conv2d(x.contiguous(memory_format=format), *parameters, stride=(2, 1), padding=1)

    return function, 1 + turn % 3 % 2, (2, 8, side, width - 1), (filters, 8, 3, 2), (filters,)


def attention(candidate, turn, head_dim=None):
    """In turn: causal; masked with the keys split; two packed sequences with a window, ALiBi and a soft cap."""
    queries, keys, kind = candidate.tiles.queries + 3, candidate.tiles.keys + 3, turn % 3
    head_dim = head_dim or (24, 12, 16)[kind]

    def function(query, key, value, mask):
        if kind < 2:
            return extended_attention(query, key, value, mask.detach() if kind else None, causal=not kind)[0]
        call = Call().packed(Window(9, 2), ([0, 7, queries], [0, 5, keys - 1]), queries, keys)
        spans, slopes = torch.tensor(call.spans, device=query.device), torch.full((1, 1), 0.1, device=query.device)
        return extended_attention(query, key, value, None, spans, slopes, softcap=2.0, lengths=call.lengths)[0]

    return function, 1 + kind % 2, (1, queries, head_dim), *[(1, keys, head_dim)] * 2, (1, queries, keys)


def attention_backward(candidate, turn, head_dim=None):
    forward, _, *shapes = attention(candidate, turn, head_dim)

    def function(gradient, *operands):
        inputs = [operand.requires_grad_() for operand in operands[:3]]
        return torch.cat(torch.autograd.grad(forward(*operands), inputs, gradient), 1)

    return function, 1, shapes[0], *shapes


def by_candidate(gpu, candidate, splits, function, *operands):
    kind = type(candidate)
    with (
        forced(gpu, candidate.name),
        mock.patch.object(kind, "splits", lambda self, problem: splits, create=True),
        mock.patch.object(kind, "build", autospec=True, side_effect=kind.build) as build,
    ):
        result = function(*operands)
    assert build.call_args.args[0] is candidate
    return result


def _summed(x, rows):
    at = torch.arange(selection._ORDERED_UP_TO + 1).remainder(5).to(x.device)
    return x.index_add(0, at, rows)


def _in_place(x, y):
    x = x.clone()
    x[:, 1:].mul_(y[:-1])
    return x


def _by_four_bits(x, signs, scales, table):
    pairs = ((signs > 0) * 19 + (signs > 1) * 172).to("cpu", torch.uint8).to(x.device)
    codes = (pairs.view(-1, 1, 16) >> torch.tensor([0, 4], dtype=torch.uint8, device=x.device).view(2, 1)) & 15
    values = table.expand(len(codes), 2, 16).gather(2, codes.long())
    return functional.linear(x, (values.view(-1, 32) * scales).view(len(signs), -1))


def _transposed(x):
    with mock.patch.object(plans, "_FEWEST_CROSSED", 0):
        return (x.mT + 1).contiguous().cpu()


def _norm_of_pixels(x):
    return functional.group_norm(x.permute(0, 3, 1, 2), 4)


PLAIN = {
    "elementwise": (lambda x, y: (functional.silu(x * 1.5 + y).exp() / (x.abs() + 1)).sqrt(), (5, 27), (27,)),
    "unaligned write": (_in_place, (4, 22), (22,)),
    "softmax": (lambda x: x.softmax(-1), (3, 131)),
    "layer norm": (lambda x, *affine: functional.layer_norm(x, (77,), *affine), (3, 77), (77,), (77,)),
    "row sums": (lambda x, y: (x * y).square().mean(-1), (3, 524), (524,)),
    "bytes": (lambda x, y: torch.where((x > 0).cpu().to(x.device), x, y), (5, 27), (27,)),
    "one-row product": (functional.linear, (1, 136), (5, 136)),
    "quantised row": (_by_four_bits, (1, 512), (129, 256), (129 * 16, 1), (16,)),
    "quantised rows": (_by_four_bits, (5, 512), (129, 256), (129 * 16, 1), (16,)),
    "atomic sums": (_summed, (7, 2), (selection._ORDERED_UP_TO + 1, 2)),
    "transposing": (_transposed, (2, 67, 70)),
    "channels-last group norm": (_norm_of_pixels, (2, 9, 11, 24)),
    "cumsum": (lambda x: x.cumsum(1), (3, 301)),
    "sort": (lambda x: x.sort().values, (2, 45)),
}


def cases(gpu):
    """A candidate that serves several dtypes runs in one of them, and the dtypes take turns."""
    for dtype in (torch.float32, torch.float16):
        for name, (function, *shapes) in PLAIN.items():
            yield f"plain {name}", dtype, TOLERANCES[dtype], (function, function, *shapes)
    for turn, candidate in enumerate(each for each in candidates(gpu) if each.is_tuned):
        if candidate.kind != "matmul" and not hasattr(candidate, "tiles"):
            continue  # a library's routine for bytes, which has its own tests
        function, splits, *shapes = globals()[candidate.kind.replace(" ", "_")](candidate, turn)
        if candidate.kind in BYTES:
            if any(takes(candidate, dtype) for dtype in BYTES[candidate.kind]):
                on_gpu = functools.partial(by_candidate, gpu, candidate, splits, function)
                yield candidate.name, torch.float32, 1e-6, (on_gpu, function, *shapes)
        elif dtypes := [
            dtype for dtype in TOLERANCES if serves(candidate, packed((2, 2), dtype, torch.device("cuda:0")))
        ]:
            dtype, on_gpu = (
                dtypes[turn // 2 % len(dtypes)],
                functools.partial(by_candidate, gpu, candidate, splits, function),
            )
            tolerance = TOLERANCES[torch.float16 if candidate.uses_tf32 else dtype]
            yield candidate.name, dtype, tolerance, (on_gpu, function, *shapes)


def head_sizes(gpu, sizes=HEAD_SIZES):
    """Attention's kernels at the head sizes of real models, which decide how many registers they take."""
    tiled = [each for each in candidates(gpu) if each.kind.startswith("attention") and each.is_tuned]
    for candidate, size, turn in itertools.product(tiled, sizes, range(3)):
        dtype = torch.float16 if candidate.tiles.mma else torch.float32
        matrix = packed((2, size), dtype, torch.device("cuda:0"))
        if candidate.supports(Attention(candidate.kind, *[matrix] * 4)):
            function, splits, *shapes = globals()[candidate.kind.replace(" ", "_")](candidate, turn, size)
            on_gpu = functools.partial(by_candidate, gpu, candidate, splits, function)
            name = f"{candidate.name}, head {size}, {('causal', 'masked', 'packed')[turn]}"
            yield name, dtype, TOLERANCES[dtype], (on_gpu, function, *shapes)


def takes(candidate, dtype):
    return candidate.serves(packed((2, 2), dtype, torch.device("cuda:0")))


def serves(candidate, matrix):
    if hasattr(candidate, "serves"):
        return has_arithmetic(matrix) and candidate.serves(matrix)
    return candidate.supports(Matmul(matrix, matrix, matrix))


def main(words=(), compares=True):
    """Without `compares`, for a device that compiles kernels and runs none."""
    gpu, failures, count = discovery.gpus()[0], 0, 0
    torch.manual_seed(0)
    for name, dtype, tolerance, (on_gpu, on_cpu, *shapes) in (
        head_sizes(gpu) if any("head" in word for word in words) else cases(gpu)
    ):
        if words and not any(word in name for word in words):
            continue
        began, operands = time.perf_counter(), [torch.randn(shape).to(dtype) for shape in shapes]
        try:
            got, verdict = on_gpu(*[operand.cuda() for operand in operands]).cpu(), "compiled"
        except OutOfResources:
            print(f"{'too large':<24}{dtype}  {name}")
            continue
        if compares:
            wanted = on_cpu(*[operand.double() for operand in operands])
            error = ((got.double() - wanted).abs().max() / wanted.abs().max()).item()
            verdict = f"{'agrees' if error <= tolerance else 'MISMATCH'} {error:.0e}"
            failures += not error <= tolerance
        count += 1
        print(f"{verdict:<15}{time.perf_counter() - began:5.1f} s  {dtype}  {name}", flush=True)
    print(f"{count} cases on {gpu.name}, {failures} mismatched")
    return int(failures > 0 or not count)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
