"""Workloads for speed.py with quantised weights. They need bitsandbytes and gguf on both sides.

Each sends one row or 256 through eight layers of Flux's width. The `float_` ones are the yardstick on the same side.
"""

import functools
from collections.abc import Callable

import numpy as np

import torch

WIDTH = 3072
Step = Callable[[int], np.ndarray]


def _float() -> torch.nn.Module:
    return torch.nn.Linear(WIDTH, WIDTH, bias=False)


def _gguf(kind: str) -> torch.nn.Module:
    import gguf
    from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

    values, size = gguf.GGML_QUANT_SIZES[quant := gguf.GGMLQuantizationType[kind]]
    blocks = torch.randint(256, (WIDTH * WIDTH // values, size), dtype=torch.uint8)
    scales = torch.tensor([2e-4] if kind == "Q8_0" else [1e-4, 7.5e-4]).half().view(torch.uint8)
    blocks[:, : len(scales)] = scales
    layer = GGUFLinear(WIDTH, WIDTH, bias=False, compute_dtype=torch.float32, device="meta")
    layer.weight = GGUFParameter(blocks.reshape(WIDTH, -1), quant_type=quant)
    return layer


def _nf4() -> torch.nn.Module:
    import bitsandbytes

    return bitsandbytes.nn.Linear4bit(WIDTH, WIDTH, bias=False, quant_type="nf4")


def _workload(make: Callable[[], torch.nn.Module], rows: int, device: str) -> Step:
    model = torch.nn.Sequential(*(make().to(device) for _ in range(8))).train()

    def step(i: int) -> np.ndarray:
        x = torch.from_numpy(np.random.RandomState(i).randn(rows, WIDTH).astype("float32")).to(device)
        return model(x).cpu().numpy()

    return torch.no_grad()(step)


_LAYERS = {"float": _float, "q8": lambda: _gguf("Q8_0"), "q4k": lambda: _gguf("Q4_K"), "nf4": _nf4}
for _name, _make in _LAYERS.items():
    for _suffix, _rows in (("row", 1), ("batch", 256)):
        globals()[f"{_name}_{_suffix}"] = functools.partial(_workload, _make, _rows)
