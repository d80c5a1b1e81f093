"""The operators in the binary of bitsandbytes. Weights are unpacked by elementwise ops, which products fold in."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchless.core.primitives.lookups import looked_up, looked_up_by_bytes

_OPTIMIZER_BLOCK = 256


@functools.cache
def _constant(values: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device=device)


@functools.cache
def _codebook(quant_type: str, device: torch.device) -> Tensor:
    from bitsandbytes.functional import get_4bit_type

    if quant_type not in ("nf4", "fp4"):
        raise ValueError(f"quant_type must be nf4 or fp4, got {quant_type}")
    with torch.inference_mode(False):
        return get_4bit_type(quant_type, device=device)


def _require_size(what: str, tensor: Tensor, count: int, shape: Sequence[int]) -> None:
    if tensor.numel() != count:
        raise RuntimeError(f"A quantised tensor of shape {list(shape)} needs {count} {what}, but got {tensor.numel()}")


def _scaled(values: Tensor, absmax: Tensor, blocksize: int, shape: Sequence[int], offset: Any = None) -> Tensor:
    """`values` is flat. Its last block may be short."""
    count = math.prod(shape)
    _require_size(f"scales for blocks of {blocksize}", absmax, -(-count // blocksize), shape)
    if count % blocksize:
        scaled = values[:count] * absmax.reshape(-1).repeat_interleave(blocksize)[:count]
    else:
        scaled = values.view(-1, blocksize) * absmax.reshape(-1, 1)
    return (scaled if offset is None else scaled + offset).view(shape)


def _four_bit_weight(packed: Tensor, absmax: Tensor, blocksize: int, code: Tensor, shape: Sequence[int]) -> Tensor:
    pairs = packed.detach().reshape(-1).view(torch.uint8)
    _require_size("bytes", pairs, -(-math.prod(shape) // 2), shape)
    _require_size("codes", code, 16, shape)
    codes = (pairs[:, None] >> _constant((4, 0), torch.uint8, pairs.device)) & 15
    return _scaled(looked_up(code.float(), codes).view(-1), absmax, blocksize, shape)


def _interleaved_weight(packed: Tensor, absmax: Tensor, blocksize: int, code: Tensor, shape: Sequence[int]) -> Tensor:
    """As bitsandbytes repacks a weight for CPUs with bfloat16 instructions, which also transposes its scales.

    In a band of 32 rows, a 16-bit word has two neighbouring values of one row, and of the row 16 further down.
    """
    rows, depth = shape
    words = packed.detach().reshape(-1).view(torch.int16)
    _require_size("words", words, rows * depth // 4, shape)
    _require_size(f"scales for blocks of {blocksize}", absmax, rows * depth // blocksize, shape)
    shifts = _constant((0, 8, 4, 12), torch.int16, words.device).view(2, 1, 1, 2)
    codes = (words.view(rows // 32, 1, -1, 16, 1).transpose(2, 3) >> shifts) & 15
    values = looked_up(code.float(), codes).reshape(rows, -1, blocksize)
    return (values * absmax.t().unsqueeze(2)).reshape(rows, depth)


def dequantize_4bit(
    A: Tensor, absmax: Tensor, blocksize: int, quant_type: str, shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    return _four_bit_weight(A, absmax, blocksize, _codebook(quant_type, A.device), shape).to(dtype)


def _eight_bit_values(A: Tensor, absmax: Tensor, code: Tensor, blocksize: int, offset: Any = None) -> Tensor:
    if A.dtype is not torch.uint8:
        raise ValueError(f"A must be uint8, got {A.dtype}")
    is_whole = code.shape == (256,) and code.device == A.device
    values = looked_up_by_bytes(code, A.reshape(-1)) if is_whole else code[A.reshape(-1).int()]
    return _scaled(values, absmax, blocksize, A.shape, offset)


def dequantize_blockwise(A: Tensor, absmax: Tensor, code: Tensor, blocksize: int, dtype: torch.dtype) -> Tensor:
    return _eight_bit_values(A, absmax, code, blocksize).to(dtype)


def gemv_4bit(A: Tensor, B: Tensor, shapeB: Sequence[int], absmax: Tensor, code: Tensor, blocksize: int) -> Tensor:
    unpack = _interleaved_weight if absmax.ndim == 2 else _four_bit_weight
    return F.linear(A, unpack(B, absmax, blocksize, code.to(B.device), shapeB).to(A.dtype))


def gemm_4bit(
    A: Tensor,
    B: Tensor,
    shapeB: Sequence[int],
    absmax: Tensor,
    blocksize: int,
    quant_type: str,
    bias: Tensor | None = None,
    absmax_8bit: Tensor | None = None,
    absmax_code: Any = None,
    absmax_offset: Any = None,
) -> Tensor:
    if absmax_8bit is not None:
        absmax = _eight_bit_values(absmax_8bit, absmax, absmax_code, 256, absmax_offset)
    return F.linear(A, dequantize_4bit(B, absmax, blocksize, quant_type, shapeB, A.dtype), bias)


def int8_linear_matmul(A: Tensor, B: Tensor) -> Tensor:
    return torch._int_mm(A.reshape(-1, A.shape[-1]), B.t()).view(*A.shape[:-1], len(B))


def optimizer_update_8bit_blockwise(name: str, g: Tensor, p: Tensor, state1: Tensor, state2: Any, *rest: Any) -> None:
    """The 32-bit update, between unpacking the states and packing them again."""
    *betas, eps, step, lr, code1, code2, absmax1, absmax2, decay, gradient_scale = rest[:13]
    firsts = list(zip(state1, absmax1)) if absmax1.ndim == 2 else [(state1, absmax1)]  # AdEMAMix has two means
    states = [(*pair, code1) for pair in firsts] + ([] if state2 is None else [(state2, absmax2, code2)])
    wide = [
        dequantize_blockwise(codes, absmax, code, _OPTIMIZER_BLOCK, torch.float32) for codes, absmax, code in states
    ]
    first, second = torch.stack(wide[: len(firsts)]), None if state2 is None else wide[-1]
    operands = g.float(), (parameter := p.detach().float()), first if absmax1.ndim == 2 else first[0], second
    settings = *betas, eps, decay, step, lr, gradient_scale, *rest[13:]
    torch.ops.bitsandbytes.optimizer_update_32bit(name, *operands, None, 0.0, 0.0, *settings)
    p.detach().copy_(parameter)
    for (codes, absmax, code), values in zip(states, [*first, second]):
        packed, scales = torch.ops.bitsandbytes.quantize_blockwise(values, code, _OPTIMIZER_BLOCK)
        codes.copy_(packed)
        absmax.copy_(scales)


def _into_out(function: Callable[..., Tensor]) -> Callable[..., None]:
    def write(*arguments: Any) -> None:
        result, out = function(*arguments[:-1]), arguments[-1]
        if out.dtype is not result.dtype or out.numel() != result.numel():
            raise ValueError(f"out must be {result.dtype} {list(result.shape)}, got {out.dtype} {list(out.shape)}")
        out.copy_(result.view(out.shape))

    return write


_WITH_OUT: list[Callable[..., Tensor]] = [dequantize_4bit, dequantize_blockwise, gemv_4bit, int8_linear_matmul]
KERNELS: dict[str, Callable[..., Any]] = {
    "gemm_4bit": gemm_4bit,
    "optimizer_update_8bit_blockwise": optimizer_update_8bit_blockwise,
    **{function.__name__: function for function in _WITH_OUT},
    **{f"{function.__name__}.out": _into_out(function) for function in _WITH_OUT},
}
IN_PYTHON = {("optimizer_update_32bit", "CPU"), ("int8_double_quant", "CUDA")}
