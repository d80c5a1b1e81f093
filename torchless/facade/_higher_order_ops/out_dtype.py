"""Runs an operator with its operands widened, so that a product of int8 can give int32."""

import functools
from typing import Any

import torch
from torch import Tensor


def out_dtype(op: Any, output_dtype: torch.dtype, *args: Any) -> Tensor:
    given = [each.dtype for each in args if isinstance(each, Tensor)]
    if op is torch.ops.aten.mm.default and output_dtype is torch.int32 and given == [torch.int8] * 2:
        return torch._int_mm(*args)
    wide = functools.reduce(torch.promote_types, given, output_dtype)
    return op(*(each.to(wide) if isinstance(each, Tensor) else each for each in args)).to(output_dtype)
