"""`torch.nn.functional`, served from the registry of ops."""

import typing as _typing

from torch.nn._multi_head import _canonical_mask, _none_or_dtype, multi_head_attention_forward  # noqa: F401
from torch.nn._scaled_products import ScalingType, SwizzleType, scaled_grouped_mm, scaled_mm  # noqa: F401
from torchless.core.forms.registry import namespace

globals().update(namespace(__name__))

__getattr__: _typing.Any  # for mypy. `torch._unserved` gives every module one
