"""What libraries ask before they call `torch.compile`."""

import contextlib
import functools
import warnings

import torch


def is_compile_supported(device_type: str) -> bool:
    return torch.device(device_type).type in ("cpu", "cuda")


@functools.cache
def warn_once(msg: str, stacklevel: int = 1) -> None:
    warnings.warn(msg, stacklevel=stacklevel + 1)


def disable_cache_limit() -> contextlib.AbstractContextManager[None]:
    """No setting limits recordings."""
    return contextlib.nullcontext()
