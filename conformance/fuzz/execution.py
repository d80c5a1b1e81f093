"""Runs a program, which is a list of lines, on whatever `import torch` gives."""

from typing import Any, NamedTuple

import numpy as np

PRELUDE = """import os, numpy as np, torch, torch.nn.functional as F
from torch import bfloat16, float16, float32, float64, int8, int16, int32, int64, uint8
boolean, EXACT = torch.bool, False
DEVICE = "cpu" if os.environ.get("TORCHLESS_DEVICE", "none") == "none" else "cuda"
def whole(shape, dtype, seed, low=-4, high=5):
    values = np.random.default_rng(seed).integers(0 if dtype is uint8 else low, high, shape)
    return torch.tensor(values > 0 if dtype is boolean else values).to(dtype).to(DEVICE)
def distinct(among, count, seed):
    return torch.tensor(np.random.default_rng(seed).permutation(among)[:count]).to(DEVICE)
def normal(shape, dtype, seed, scale=1.0):
    values = torch.tensor(np.random.default_rng(seed).standard_normal(shape) * scale).float().to(dtype)
    return (values.double() if EXACT else values).to(DEVICE)
def mask(shape, seed, share=0.7):
    return torch.tensor(np.random.default_rng(seed).random(shape) < share).to(DEVICE)
"""
FLOATS = ["float32"] * 5 + ["float16", "bfloat16", "float64"]
INTEGERS = ["int64", "int64", "int32", "uint8", "int8", "int16", "boolean"]


class Value(NamedTuple):
    dtype: str
    strides: tuple[int, ...]  # of the dimensions that have more than one element
    array: np.ndarray


def variables(names: dict[str, Any], kinds: str = "vsg") -> list[str]:
    """`v1` is an exact value, `s1` an inexact one that nothing else uses, and `g1` a gradient."""
    return [name for name, value in names.items() if name[0] in kinds and name[1:].isdigit() and value is not None]


def fresh_names() -> dict[str, Any]:
    exec(PRELUDE, names := {})
    return names


def execute(lines: list[str], exact: bool = False, compiled: bool = False) -> dict[str, Value] | str:
    """The variables at the end, or the error. `exact` draws normal values as float64."""
    import torch

    names, started = fresh_names(), [0]
    names["EXACT"] = exact

    def body() -> None:
        for started[0], line in enumerate(lines):
            exec(line, names)

    def read(tensor: Any) -> Value:
        strides = tuple(step for step, size in zip(tensor.stride(), tensor.shape) if size > 1 and tensor.numel())
        values = tensor.detach().cpu()
        return Value(str(tensor.dtype), strides, (values.float() if values.dtype is torch.bfloat16 else values).numpy())

    try:
        (torch.compile(body, mode="reduce-overhead") if compiled else body)()
        # The newest first, so that work which was deferred is asked for out of order.
        return {name: read(names[name]) for name in reversed(variables(names))}
    except Exception as error:
        return f"line {started[0]}: {type(error).__name__}: {str(error)[:200]}"
