"""cuBLAS's switches, and the choice among PyTorch's attention kernels."""

import functools
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import _precision
from torch._gpus import is_available as is_built
from torch._switches import switched


class _Cublas:
    allow_tf32, fp32_precision = _precision.older_switch("matmul", off="ieee"), _precision.switch("matmul")
    allow_fp16_reduced_precision_reduction = allow_bf16_reduced_precision_reduction = True
    allow_fp16_accumulation = False


matmul = _Cublas()
_attention = dict.fromkeys(("enable_flash", "enable_math", "enable_mem_efficient", "enable_cudnn"), True)
for _switch in _attention:
    globals()[f"{_switch}_sdp"] = functools.partial(_attention.__setitem__, _switch)
    globals()[f"{_switch.removeprefix('enable_')}_sdp_enabled"] = functools.partial(_attention.__getitem__, _switch)


def sdp_kernel(**values: Any) -> AbstractContextManager[None]:
    return switched(_attention, values)


def is_flash_attention_available() -> bool:
    return False


class SDPAParams(NamedTuple):
    query: Any
    key: Any
    value: Any
    attn_mask: Any
    dropout: float
    is_causal: bool
    enable_gqa: bool


def can_use_flash_attention(params: SDPAParams, debug: bool = False) -> bool:
    """Those who ask go on to call PyTorch's kernel by its own name, and there is none of the three here."""
    return False


can_use_efficient_attention = can_use_cudnn_attention = can_use_flash_attention

_math_sdp = {"in_half_precision": False}
allow_fp16_bf16_reduction_math_sdp = functools.partial(_math_sdp.__setitem__, "in_half_precision")
fp16_bf16_reduction_math_sdp_allowed = functools.partial(_math_sdp.__getitem__, "in_half_precision")
