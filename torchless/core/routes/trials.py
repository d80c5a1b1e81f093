"""Tries the tiled kernels on a GPU's tensor cores before any result depends on them."""

import threading
import warnings

import numpy as np

from torchless.core.primitives import transfer
from torchless.core.tensor import Tensor, devices, dtypes
from torchless.core.tensor.layout import packed
from torchless.engine.runtime import cache
from torchless.engine.runtime.device import Device
from torchless.errors import OutOfMemoryError

_lock = threading.RLock()
_tried: set[Device] = set()


def has_sound_fragments(device: devices.device) -> bool:
    """A pass is kept on disk. After a failure, tinygrad's scheduler uses the tensor cores instead."""
    backend = devices.backend(device)
    if backend is None or not backend.has_fragments:
        return False
    with _lock:
        if backend not in _tried:
            _tried.add(backend)  # the trial itself asks
            try:
                cache.cached(f"{backend.identity} {backend.name} {cache.code_version()} trial", lambda: _try(device))
            except (KeyboardInterrupt, MemoryError, OutOfMemoryError):
                _tried.remove(backend)
                raise
            except Exception as error:  # the compiler and the driver fail in their own ways
                backend.has_fragments = False
                warnings.warn(
                    f"torchless's tensor-core kernels failed their trial on {backend.name}, so slower ones are used: "
                    f"{error}",
                    stacklevel=1,
                )
    return backend.has_fragments


def _try(device: devices.device) -> bytes:
    """Between them the three kernels use every instruction, in both dtypes. Small integers multiply exactly."""
    from torchless.core.routes import tiling
    from torchless.core.routes.convolutions import Geometry

    random = np.random.default_rng(0)

    def drawn(dtype: dtypes.dtype, *shape: int) -> tuple[np.ndarray, Tensor]:
        values = random.integers(-2, 3, shape).astype(np.float32)
        return values, transfer.from_array(values, dtype, device)

    def compare(name: str, got: Tensor | None, wanted: np.ndarray, tolerance: float = 0.0) -> None:
        if got is None or not np.abs(transfer.to_array(got) - wanted).max() <= tolerance:
            raise ArithmeticError(f"{name} gave wrong values")

    (a, left), (b, right) = drawn(dtypes.bfloat16, 70, 168), drawn(dtypes.bfloat16, 168, 72)
    route = tiling.product(packed((70, 72), dtypes.float32, device), left._layout, right._layout)
    compare("a product", route and route(left, right), a @ b)

    (a, weight), (b, input) = drawn(dtypes.float16, 20, 16, 3), drawn(dtypes.float16, 2, 16, 37)
    out, geometry = packed((2, 20, 37), dtypes.float16, device), Geometry((1,), (1,), (1,), (1,), 1)
    route = tiling.convolution.__wrapped__(out, weight._layout, input._layout, None, geometry)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(b, [(0, 0), (0, 0), (1, 1)]), 3, -1)
    compare("a convolution", route and route(weight, input), np.einsum("fct,ncxt->nfx", a, windows))

    (a, query), (b, key), (c, value) = (drawn(dtypes.float16, 2, 70, 16) for _ in range(3))
    weights = np.exp(a @ b.mT / 4)
    try:
        got = tiling.attention(query._layout, [query, key, value], causal=False, scale=0.25)
    finally:
        tiling.heads.cache_clear()
    compare("attention", got, weights / weights.sum(-1, keepdims=True) @ c, 0.01)
    return b"passed"
