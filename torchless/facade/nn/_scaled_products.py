"""Products of float8 matrices, with the way of scaling named."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._refusal import refusing
from torchless.core.dispatch.native_enum import NativeEnum
from torchless.core.tensor import Tensor, dtypes
from torchless.errors import UnsupportedError


class ScalingType(NativeEnum):
    TensorWise, RowWise, BlockWise1x16, BlockWise1x32, BlockWise1x128, BlockWise128x128 = range(6)


class SwizzleType(NativeEnum):
    NO_SWIZZLE, SWIZZLE_32_4_4 = range(2)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def scaled_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    scale_a: Any,
    scale_recipe_a: Any,
    scale_b: Any,
    scale_recipe_b: Any,
    swizzle_a: Any = None,
    swizzle_b: Any = None,
    bias: Tensor | None = None,
    output_dtype: dtypes.dtype | None = dtypes.bfloat16,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Tensor:
    recipes, scales = _listed(scale_recipe_a) + _listed(scale_recipe_b), _listed(scale_a) + _listed(scale_b)
    is_swizzled = SwizzleType.SWIZZLE_32_4_4 in _listed(swizzle_a) + _listed(swizzle_b)
    if recipes not in ([ScalingType.TensorWise] * 2, [ScalingType.RowWise] * 2) or is_swizzled or contraction_dim:
        raise UnsupportedError("scaled_mm scales by tensor or by row, with no swizzle and no contraction_dim")
    counts = [1, 1] if recipes[0] is ScalingType.TensorWise else [mat_a.shape[0], mat_b.shape[1]]
    if [scale.numel() for scale in scales] != counts:
        raise ValueError(f"Invalid scaling configuration: {recipes[0].name} needs {counts[0]} and {counts[1]} scales")
    return torch._scaled_mm(mat_a, mat_b, *scales, bias, None, output_dtype, use_fast_accum)


scaled_grouped_mm = refusing("torch.nn.functional", "scaled_grouped_mm", "call scaled_mm for each group")
