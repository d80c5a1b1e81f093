"""Products of float8, int8 and packed int4 matrices. Each unpacks with elementwise ops, which the product folds in."""

from __future__ import annotations

from typing import Any

from torchless.core.autograd.graph import tracking
from torchless.core.dispatch.primitive import primitive
from torchless.core.forms.registry import op
from torchless.core.lazy.generating import positions
from torchless.core.ops.joining import cat
from torchless.core.ops.products import product
from torchless.core.routes.matmul import operand_dtype, scaled_route, special_route
from torchless.core.tensor import Tensor, devices, dtypes
from torchless.errors import UnsupportedError

_FLOATS = dtypes.float32, dtypes.float16, dtypes.bfloat16


def _require(condition: Any, name: str, wanted: str, *given: Tensor) -> None:
    if not condition:
        described = ", ".join(f"{tensor.dtype} {list(tensor.shape)}" for tensor in given)
        raise RuntimeError(f"{name}: expected {wanted}, but got {described}")


def _require_product(name: str, left: Tensor, right: Tensor) -> None:
    fits = left.ndim == right.ndim == 2 and left.shape[1] == right.shape[0]
    _require(fits, name, "two matrices that can be multiplied", left, right)


@op("torch._scaled_mm")
@primitive("_scaled_mm.default")
def _scaled_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """As in PyTorch, `scale_result` has no effect on the CPU, and a card's float8 sums may have fewer bits."""
    _require_product("_scaled_mm", input, mat2)
    rows, columns, dtype = len(input), mat2.shape[1], out_dtype or input.dtype
    if dtypes.BY_NAME["float8_e8m0fnu"] in (scale_a.dtype, scale_b.dtype):
        raise UnsupportedError("torchless has no block-scaled (MX) product. Scale by tensor, or by row and column")
    are_float8 = all(each.is_floating_point() and each.dtype.itemsize == 1 for each in (input, mat2))
    fit = scale_a.numel() == scale_b.numel() == 1 or (scale_a.shape, scale_b.shape) == ((rows, 1), (1, columns))
    if not (are_float8 and fit and scale_a.dtype is scale_b.dtype is dtypes.float32):
        raise ValueError(
            "Invalid scaling configuration. The matrices must be float8, and the scales float32: single values, or of "
            f"shapes ({rows}, 1) and (1, {columns}). They are {list(scale_a.shape)} and {list(scale_b.shape)}"
        )
    if scale_result is not None and not input.is_cpu and dtype.itemsize == 1:
        raise UnsupportedError("_scaled_mm has no scale_result on a GPU. Ask for a wider result, and scale that")
    if bias is not None:
        _require(bias.numel() == columns, "_scaled_mm", f"a bias of {columns} values", bias)
        bias = bias.reshape(-1)
    matrices, given = (input._layout, mat2._layout), [each for each in (scale_a, scale_b, bias) if each is not None]
    are_single = scale_a.numel() == scale_b.numel() == 1 and scale_a.device == scale_b.device == input.device
    is_one_call = are_single and not tracking(*given) and (bias is None or bias.dtype is dtype)
    if is_one_call and (route := scaled_route(*matrices, dtype, None if bias is None else bias._layout)):
        return route(input, mat2, *given)
    if route := special_route(*matrices, dtypes.float32):
        sums = route(input, mat2)
    else:
        exact = operand_dtype(input._layout, dtypes.bfloat16)  # holds every float8, and suits tensor cores
        sums = product(input.to(exact), mat2.to(exact), True)
    result = sums * scale_a.reshape(-1, 1) * scale_b.reshape(1, -1)
    return (result if bias is None else result + bias.float()).to(dtype)


@op("torch._int_mm")
@primitive("_int_mm.default")
def _int_mm(input: Tensor, mat2: Tensor) -> Tensor:
    _require_product("_int_mm", input, mat2)
    _require(input.dtype in (dtypes.int8, dtypes.uint8) and mat2.dtype is dtypes.int8, "_int_mm", "int8", input, mat2)
    if route := special_route(input._layout, mat2._layout, dtypes.int32):
        return route(input, mat2)
    # float32 sums integers exactly up to 2**24, so the sum is taken in pieces that stay below.
    depth = 1024 if input.dtype is dtypes.int8 else 512
    exact = operand_dtype(input._layout, dtypes.float16)
    pieces = zip(input.split(depth, 1), mat2.split(depth))
    first, *others = (product(left.to(exact), right.to(exact), True).int() for left, right in pieces)
    return sum(others, first)


@op("torch._weight_int8pack_mm")
@primitive("_weight_int8pack_mm.default")
def _weight_int8pack_mm(input: Tensor, mat2: Tensor, scales: Tensor) -> Tensor:
    fits = input.ndim == mat2.ndim == 2 and (mat2.shape[1:], scales.shape) == (input.shape[1:], mat2.shape[:1])
    wanted = "float (rows, depth), int8 (columns, depth) and (columns,)"
    are_typed = input.dtype in _FLOATS and mat2.dtype is dtypes.int8
    _require(fits and are_typed, "_weight_int8pack_mm", wanted, input, mat2, scales)
    return (product(input, mat2.to(input.dtype).t(), True) * scales).to(input.dtype)


def _nibbles(words: Tensor) -> Tensor:
    """Along a new last dimension, the lowest first."""
    shifts = (positions(words.dtype.itemsize * 2, words.device) * 4).to(words.dtype)
    return (words.unsqueeze(-1) >> shifts) & 15


def _times_int4(input: Tensor, codes: Tensor, group: int, scales_and_zeros: Tensor) -> Tensor:
    """`codes` is (columns, depth), and `scales_and_zeros` is (groups, columns, 2)."""
    scales, zeros = (part.contiguous().t().unsqueeze(2) for part in scales_and_zeros.unbind(2))
    weight = (codes.reshape(len(codes), -1, group).float() - 8) * scales + zeros
    carrier = operand_dtype(input._layout, input.dtype)
    return product(input.to(carrier), weight.reshape(codes.shape).to(carrier).t()).to(input.dtype)


def _require_groups(name: str, input: Tensor, columns: int, group: int, scales_and_zeros: Tensor) -> None:
    fits = group in (32, 64, 128, 256) and input.dtype in _FLOATS and not input.shape[1] % group
    _require(fits, name, f"float rows of whole groups of 32, 64, 128 or 256 (here {group})", input)
    shape = input.shape[1] // group, columns, 2
    _require(scales_and_zeros.shape == shape, name, f"scales and zeros of shape {list(shape)}", scales_and_zeros)


def _bands(columns: int) -> list[tuple[int, int, int, bool]]:
    """PyTorch's CPU layout, which follows the vector width: (first column, bands, width, whether halves share bytes).

    In a band that is not whole, or without x86's vectors, neighbouring columns share a byte.
    """
    lanes = devices.host.vector_lanes
    width = max(lanes, 8) * 4
    whole, rest = divmod(columns, width)
    found = [(0, whole, width, lanes >= 8), (whole * width, 1, rest, False)]
    return [band for band in found if band[1] * band[2]]


@op("torch._convert_weight_to_int4pack_for_cpu")
@primitive("_convert_weight_to_int4pack_for_cpu.default")
def _convert_weight_to_int4pack_for_cpu(input: Tensor, innerKTiles: int) -> Tensor:
    fits = input.ndim == 2 and input.numel() and not (len(input) % 16 or input.size(1) % 2)
    wanted = "int32 (a multiple of 16, an even number)"
    _require(fits and input.dtype is dtypes.int32, "_convert_weight_to_int4pack_for_cpu", wanted, input)
    parts = []
    for first, count, width, by_halves in _bands(len(input)):
        band = input.narrow(0, first, count * width).to(dtypes.uint8).reshape(count, width, -1).mT
        low, high = band.chunk(2, 2) if by_halves else (band[..., ::2], band[..., 1::2])
        parts.append((low | high << 4).reshape(count * width, -1))
    return cat(parts)


@op("torch._weight_int4pack_mm_for_cpu")
@primitive("_weight_int4pack_mm_for_cpu.default")
def _weight_int4pack_mm_for_cpu(input: Tensor, mat2: Tensor, qGroupSize: int, qScaleAndZeros: Tensor) -> Tensor:
    name = "_weight_int4pack_mm_for_cpu"
    fits = input.ndim == mat2.ndim == 2 and mat2.shape[1] * 2 == input.shape[1] and not len(mat2) % 16
    _require(fits and mat2.dtype is dtypes.uint8, name, "(rows, depth) and uint8 (columns, depth / 2)", input, mat2)
    _require_groups(name, input, len(mat2), qGroupSize, qScaleAndZeros)
    parts = []
    for first, count, width, by_halves in _bands(len(mat2)):
        codes = _nibbles(mat2.narrow(0, first, count * width).reshape(count, -1, width // 2))
        codes = codes.permute((0, 3, 2, 1) if by_halves else (0, 2, 3, 1)).reshape(count * width, -1)
        parts.append(_times_int4(input, codes, qGroupSize, qScaleAndZeros.narrow(1, first, count * width)))
    return cat(parts, 1)


# On a GPU the layout is NVIDIA's, whatever the card. An int32 (band, outer, column, pair, inner) has the nibbles
# (odd, quarter), and a value's place in the sum is (outer, inner, quarter, pair, odd).


def _require_gpu(name: str, tensor: Tensor) -> None:
    if tensor.device is devices.CPU:
        raise NotImplementedError(
            f"Could not run 'aten::{name}' with arguments from the 'CPU' backend. Use {name}_for_cpu"
        )


@op("torch._convert_weight_to_int4pack")
@primitive("_convert_weight_to_int4pack.default")
def _convert_weight_to_int4pack(input: Tensor, innerKTiles: int) -> Tensor:
    name = "_convert_weight_to_int4pack"
    _require_gpu(name, input)
    fits = input.ndim == 2 and innerKTiles in (2, 4, 8) and not input.shape[1] % (innerKTiles * 8)
    _require(fits and input.dtype is dtypes.uint8, name, f"uint8 rows of whole groups of {innerKTiles} tiles", input)
    padded = cat([input, input.new_zeros(-len(input) % 8, input.shape[1])])
    codes = _nibbles(padded).flip(-1).reshape(len(padded) // 8, 8, -1, innerKTiles // 2, 4, 4, 2)
    low, high = codes.permute(0, 2, 1, 5, 3, 6, 4).reshape(-1, 2).unbind(1)
    return (low | high << 4).view(dtypes.int32).view(len(codes), -1, 32, innerKTiles // 2)


@op("torch._weight_int4pack_mm")
@primitive("_weight_int4pack_mm.default")
def _weight_int4pack_mm(input: Tensor, mat2: Tensor, qGroupSize: int, qScaleAndZeros: Tensor) -> Tensor:
    name = "_weight_int4pack_mm"
    _require_gpu(name, input)
    fits = input.ndim == 2 and mat2.ndim == 4 and mat2.shape[2] == 32 and mat2.shape[1:].numel() == input.shape[1]
    _require(fits and mat2.dtype is dtypes.int32, name, "(rows, depth) and a packed weight of that depth", input, mat2)
    _require_groups(name, input, len(mat2) * 8, qGroupSize, qScaleAndZeros)
    codes = _nibbles(mat2.unflatten(2, (8, 4))).unflatten(-1, (2, 4)).permute(0, 2, 1, 4, 6, 3, 5)
    return _times_int4(input, codes.reshape(len(mat2) * 8, -1), qGroupSize, qScaleAndZeros)
