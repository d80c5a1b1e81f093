"""The cases of `torchless gpu`: a plain PyTorch program, which runs under torchless and under PyTorch alike.

A case makes a function and its operands on the CPU. Modules among the operands are moved as tensors are.
"""

import copy
import json
import statistics
import sys
import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}  # of the result's norm

Made = tuple[Callable[..., Any], list[Any]]


class Case(NamedTuple):
    make: Callable[[bool], Made]  # takes whether sizes are small
    dtype: torch.dtype
    library: str = "torch"
    tolerance: float | None = None


def _elementwise(small: bool) -> Made:
    shape = (64, 200) if small else (8192, 4096)
    return lambda x, y: functional.gelu(x * 0.5 + y).softmax(-1), [torch.randn(shape), torch.randn(shape[1])]


def _indexing(small: bool) -> Made:
    rows = 50 if small else 50_000

    def run(table: Any, ids: Any) -> Any:
        return torch.cat([table[ids].cumsum(0), table.index_add(0, ids, table[: len(ids)])]).sort().values

    return run, [torch.randn(rows, 64), torch.randint(rows, (rows // 2,))]


def _linear(rows: int) -> Callable[[bool], Made]:
    def make(small: bool) -> Made:
        width = 264 if small else 4096
        return functional.linear, [torch.randn(min(rows, 77) if small else rows, width), torch.randn(width, width)]

    return make


def _convolution(small: bool) -> Made:
    channels, side = (32, 17) if small else (320, 64)
    layers = torch.nn.GroupNorm(32, channels), torch.nn.SiLU(), torch.nn.Conv2d(channels, channels, 3, padding=1)
    return lambda block, x: block(x), [torch.nn.Sequential(*layers), torch.randn(2, channels, side, side)]


def _attention(depth: int, causal: bool) -> Callable[[bool], Made]:
    def make(small: bool) -> Made:
        operands = [torch.randn((1, 2, 70, depth) if small else (2, 8, 4096, depth)) for _ in range(3)]
        return lambda *given: functional.scaled_dot_product_attention(*given, is_causal=causal), operands

    return make


def _decoding_attention(small: bool) -> Made:
    keys = 600 if small else 8192
    operands = [torch.randn(1, 32, 1, 128), torch.randn(1, 8, keys, 128), torch.randn(1, 8, keys, 128)]
    return lambda *given: functional.scaled_dot_product_attention(*given, enable_gqa=True), operands


def _gradient(small: bool) -> Made:
    width = 32 if small else 1024

    def run(layer: Any, x: Any) -> Any:
        with torch.enable_grad():
            return torch.autograd.grad(layer(x).square().mean(), layer.self_attn.in_proj_weight)[0]

    layer = torch.nn.TransformerEncoderLayer(width, 8, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
    return run, [layer, torch.randn(4, width // 4, width)]


def _unet(small: bool) -> Made:
    from diffusers import UNet2DConditionModel

    tiny: dict[str, Any] = {"block_out_channels": (32,) * 4, "layers_per_block": 1, "attention_head_dim": 2}
    model: Any = UNet2DConditionModel(cross_attention_dim=768, **tiny if small else {})
    side = 8 if small else 64
    operands = [model.eval(), torch.randn(2, 4, side, side), torch.randn(2, 77, 768)]
    return lambda unet, latents, text: unet(latents, 500, text).sample, operands


def _llama(small: bool) -> Made:
    from transformers import LlamaConfig, LlamaForCausalLM

    width, layers, words = (128, 2, 100) if small else (2048, 8, 32_000)
    sizes: dict[str, Any] = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    sizes |= {"vocab_size": words, "num_attention_heads": width // 64, "num_key_value_heads": width // 128}

    def run(model: Any, ids: Any) -> Any:
        """A prompt and then eight given tokens, so that a rounding cannot change the text."""
        cache = model(ids[:, :-8]).past_key_values
        return torch.cat([model(token, past_key_values=cache).logits for token in ids[:, -8:].split(1, 1)], 1)

    return run, [LlamaForCausalLM(LlamaConfig(**sizes)).eval(), torch.randint(words, (1, width // 8))]


CASES = {
    "elementwise": Case(_elementwise, torch.float16),
    "indexing": Case(_indexing, torch.float32),
    "product_float32": Case(_linear(4096), torch.float32),
    "product_float16": Case(_linear(4096), torch.float16),
    "product_bfloat16": Case(_linear(4096), torch.bfloat16),
    "one_row_product": Case(_linear(1), torch.float16),
    "convolution": Case(_convolution, torch.float16),
    "convolution_float32": Case(_convolution, torch.float32, tolerance=2e-3),  # in TF32 where the card has it
    "attention": Case(_attention(40, causal=False), torch.float16),
    "causal_attention": Case(_attention(128, causal=True), torch.bfloat16),
    "decoding_attention": Case(_decoding_attention, torch.float16),
    "gradient": Case(_gradient, torch.float32),
    "sd15_unet": Case(_unet, torch.float16, "diffusers"),
    "llama": Case(_llama, torch.float16, "transformers"),
}


def _moved(operands: list[Any], device: str, dtype: torch.dtype) -> list[Any]:
    return [
        torch.nn.Module.to(copy.deepcopy(operand), device, dtype)
        if isinstance(operand, torch.nn.Module)
        else operand.to(device, dtype if operand.is_floating_point() else None)
        for operand in operands
    ]


def _seconds(function: Callable[..., Any], operands: list[Any], repeats: int) -> tuple[float, Any]:
    """Every result is kept until the end, since torchless does not compute one that is dropped unread."""
    began = time.perf_counter()
    results = [function(*operands) for _ in range(repeats)]
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / repeats, results[-1]


def _milliseconds(function: Callable[..., Any], operands: list[Any]) -> tuple[float, Any]:
    repeats = 10 if min(_seconds(function, operands, 1)[0] for _ in range(2)) < 0.01 else 1
    runs = [_seconds(function, operands, repeats) for _ in range(7)]
    return statistics.median(seconds for seconds, _ in runs) * 1e3, runs[-1][1]


def _rates(flops: int, touched: list[Any], dtype: torch.dtype, seconds: float) -> dict[str, Any]:
    """The share is of whichever peak the case is nearer to: the arithmetic's, or the memory's if it moves each once."""
    from torchless.engine.backends import discovery

    gpu = discovery.gpus()[0]
    nbytes = sum(each.nbytes for own in touched for each in ([own] if torch.is_tensor(own) else own.parameters()))
    limits = (flops, gpu.peak_flops(dtype.itemsize)), (nbytes, gpu.report().bytes_per_second)
    is_known = all(peak for amount, peak in limits if amount)
    share = 100 * max(amount / peak for amount, peak in limits if amount) / seconds if is_known else None
    return {"gflops": flops / seconds / 1e9, "gigabytes_per_second": nbytes / seconds / 1e9, "percent_of_peak": share}


@torch.no_grad()
def _run(case: Case, small: bool, checks: bool) -> dict[str, Any]:
    if find_spec(case.library) is None:
        return {"skipped": f"needs {case.library}"}
    torch.manual_seed(0)
    function, operands = case.make(small)
    operands = _moved(operands, "cpu", case.dtype)
    on_gpu, report = _moved(operands, "cuda", case.dtype), dict[str, Any]()
    report["first_seconds"] = _seconds(function, on_gpu, 1)[0]
    report["eager_ms"], eager = _milliseconds(function, on_gpu)
    if checks:
        replaying = torch.compile(function, mode="reduce-overhead")
        # Graphs are made for other inputs, so that one which kept its arguments gives a wrong result.
        others = [operand.roll(1, -1) if torch.is_tensor(operand) else operand for operand in on_gpu]
        _seconds(replaying, others, 5)
        report["compiled_ms"], compiled = _milliseconds(replaying, on_gpu)
        with FlopCounterMode(display=False) as counter:
            wanted = function(*_moved(operands, "cpu", torch.float32))
        report |= _rates(counter.get_total_flops(), [eager, *operands], case.dtype, report["eager_ms"] / 1e3)
        errors = torch.stack([(got.cpu().float() - wanted).norm() / wanted.norm() for got in (eager, compiled)])
        if (error := errors.max().item()) <= (case.tolerance or _TOLERANCES[case.dtype]):
            report["error"] = error
        else:
            report["failure"] = "differs by {:.1e} when eager and {:.1e} when compiled".format(*errors.tolist())
    return report


def _answer(question: str, case: str = "", size: str = "") -> dict[str, Any]:
    if question != "describe":
        return _run(CASES[case], size == "small", question == "check")
    return {
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "version": str(torch.__version__),
        "is_torchless": "torchless.core" in sys.modules,
        "cases": list(CASES),
    }


if __name__ == "__main__":
    print(json.dumps(_answer(*sys.argv[1:])))
