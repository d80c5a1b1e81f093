"""Choosing among PyTorch's attention kernels. They all compute the same values, and torchless has one for them all."""

import contextlib
from collections.abc import Iterator

from torchless.core.dispatch.native_enum import NativeEnum

__all__ = ["SDPBackend", "sdpa_kernel"]


class SDPBackend(NativeEnum):
    ERROR = -1
    MATH = 0
    FLASH_ATTENTION = 1
    EFFICIENT_ATTENTION = 2
    CUDNN_ATTENTION = 3
    OVERRIDEABLE = 4


@contextlib.contextmanager
def sdpa_kernel(backends: SDPBackend | list[SDPBackend], set_priority: bool = False) -> Iterator[None]:
    if not all(isinstance(backend, SDPBackend) for backend in (backends if isinstance(backends, list) else [backends])):
        raise AssertionError("sdpa_kernel takes one SDPBackend or a list of them")
    yield
