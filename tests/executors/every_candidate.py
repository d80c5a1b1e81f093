"""Runs each kernel that the GPU's back end offers, and compares it with the CPU. Sizes suit an emulator.

    python tests/executors/every_candidate.py [WORD ...]   # only the cases whose names have one of the words

Exits with 1 on a mismatch. The other programs in this folder call it, on a device that they have set up.
"""

import functools
import sys
import time

import torch
from torch.nn import functional
from torchless.core.primitives import selection
from torchless.core.routes import gpu_matmul, tile_plans, tiling, trials
from torchless.core.routes.geometry import Geometry
from torchless.core.tensor import wrap
from torchless.core.tensor.layout import packed
from torchless.engine.backends import discovery
from torchless.engine.runtime.candidates import Scheduled

TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def layouts(shape, *tensors):
    return packed(shape, tensors[0].dtype, tensors[0].device), *(tensor._layout for tensor in tensors)


def product(candidate, turn):
    """Over a tile in each direction. In turn: whole chunks along the depth, odd sizes in two parts, chunks across."""
    rows, columns, depth = candidate[:3] if len(candidate) > 2 else (32, 32, 16)
    extra = 3 if turn % 3 == 1 else 8
    rows, columns, depth = rows + extra, columns + extra, depth * (1 + (turn % 3 != 2)) + extra

    def operands(left, right, bias):
        return (left.view(depth, rows).T, right.view(depth, columns), bias) if turn % 3 == 2 else (left, right.T, bias)

    def on_gpu(*given):
        if isinstance(candidate, Scheduled):
            left, right, bias = operands(*given)
            return gpu_matmul._scheduled(*layouts((rows, columns), left, right), candidate.cores)(left, right) + bias
        return trials.product_route(candidate, 1 + turn % 3 % 2, *layouts((rows, columns), *operands(*given)))(
            *operands(*given)
        )

    def on_cpu(*given):
        left, right, bias = operands(*given)
        return left @ right + bias

    return on_gpu, on_cpu, (rows, depth), (columns, depth), (columns,)


def convolution(candidate, turn):
    side, filters, groups = int(candidate.columns**0.5), candidate.rows + 3 * (turn % 2), 1
    geometry, shape = Geometry((2, 1), (1, 1), (1, 1), (1, 1), groups), (1, filters, side + 1, side + 1)

    def on_gpu(*given):
        return tile_plans.convolution(candidate, 1 + turn % 2, *layouts(shape, *given), geometry)(*given)

    def on_cpu(weight, input, bias):
        return functional.conv2d(input, weight, bias, (2, 1), 1)

    return on_gpu, on_cpu, (filters, 8, 3, 2), (1, 8, 2 * side + 1, side), (filters,)


def attention(candidate, turn):
    """In turn: causal, and masked in two parts."""
    queries, keys, depth, causal = candidate.queries + 3, candidate.keys + 3, 12 if turn % 2 else 24, not turn % 2

    def on_gpu(*given):
        out, *operands = layouts((1, queries, depth), *given)
        return wrap(tile_plans.attention(candidate, 1 + turn % 2, out, operands, causal)(0.25, *given)._storage, out)

    on_cpu = functools.partial(functional.scaled_dot_product_attention, is_causal=causal, scale=0.25)
    return on_gpu, on_cpu, (1, queries, depth), *[(1, keys, depth)] * 2, *[(1, queries, keys)] * (not causal)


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


PLAIN = {
    "elementwise": (lambda x, y: (functional.silu(x * 1.5 + y).exp() / (x.abs() + 1)).sqrt(), (5, 27), (27,)),
    "unaligned write": (_in_place, (4, 22), (22,)),
    "softmax": (lambda x: x.softmax(-1), (3, 131)),
    "layer norm": (lambda x, *affine: functional.layer_norm(x, (77,), *affine), (3, 77), (77,), (77,)),
    "one-row product": (functional.linear, (1, 136), (5, 136)),
    "quantised row": (_by_four_bits, (1, 512), (129, 256), (129 * 16, 1), (16,)),
    "quantised rows": (_by_four_bits, (5, 512), (129, 256), (129 * 16, 1), (16,)),
    "atomic sums": (_summed, (7, 2), (selection._ORDERED_UP_TO + 1, 2)),
    "cumsum": (lambda x: x.cumsum(1), (3, 301)),
    "sort": (lambda x: x.sort().values, (2, 45)),
}


def cases(gpu):
    """A candidate that serves several dtypes runs in one of them, and the dtypes take turns."""
    for dtype in (torch.float32, torch.float16):
        for name, (function, *shapes) in PLAIN.items():
            yield f"plain {name}", dtype, TOLERANCES[dtype], (function, function, *shapes)
    served = {}
    for dtype in TOLERANCES:
        offered = tiling.offered(packed((1,), dtype, torch.device("cuda:0")))
        for make, candidates in zip((product, convolution, attention), offered, strict=True):
            for candidate in candidates:
                served.setdefault((make, candidate), []).append(dtype)
    for turn, ((make, candidate), dtypes) in enumerate(served.items()):
        dtype = dtypes[turn // 2 % len(dtypes)]
        tolerance = TOLERANCES[torch.float16 if getattr(candidate, "uses_tf32", False) else dtype]
        if make is attention:
            heads = packed((1, 24), dtype, torch.device("cuda:0"))
            needs = tile_plans.attention_needs(candidate, heads, heads)
        else:
            needs = tile_plans.product_needs(candidate, dtype) if len(candidate) > 2 else (0, 0)
        if tiling._has_room(gpu, *needs):
            yield f"{make.__name__} {candidate}", dtype, tolerance, make(candidate, turn)


def main(words=(), compares=True):
    """Without `compares`, for a device that compiles kernels and runs none."""
    gpu, failures, count = discovery.gpus()[0], 0, 0
    torch.manual_seed(0)
    for name, dtype, tolerance, (on_gpu, on_cpu, *shapes) in cases(gpu):
        if words and not any(word in name for word in words):
            continue
        began, operands = time.perf_counter(), [torch.randn(shape).to(dtype) for shape in shapes]
        got, verdict = on_gpu(*[operand.cuda() for operand in operands]).cpu(), "compiled"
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
