"""Whether a GPU's atomic additions may be used. They have a trial, as its tiled kernels do."""

from __future__ import annotations

import functools
import warnings

import numpy as np

from torchless.core.lazy import fusion, observing
from torchless.core.primitives.transfer import from_array, to_array
from torchless.core.tensor import devices, dtypes, wrap
from torchless.core.tensor.layout import strided
from torchless.errors import OutOfMemoryError
from torchless.mappings.kernels.common import gather_scatter

_COUNT, _BINS = 600, 3


@functools.cache
@observing.paused()
def are_sound(device: devices.device, dtype: dtypes.dtype) -> bool:
    backend, format = devices.backend(device), dtype._format
    if backend is None or format.parts > 1 or not backend.adds_atomically(format.stored):
        return False
    try:
        _try(device, dtype)
    except OutOfMemoryError:
        raise
    except Exception as error:  # compilers and drivers fail in their own ways
        warnings.warn(f"Atomic sums failed their trial on {backend.name}, and are not used: {error}", stacklevel=1)
        return False
    return True


def _try(device: devices.device, dtype: dtypes.dtype) -> None:
    values, bins = np.arange(_COUNT) - 100, np.arange(_COUNT) % _BINS
    sums, fault = from_array(np.zeros(_BINS), dtype, device), from_array(np.zeros(3, np.int64), None, device)
    outputs = [
        wrap(sums._storage, strided((_COUNT, _BINS), (0, 1), dtype, device)),
        wrap(fault._storage, strided((_COUNT,), (0,), dtypes.int64, device)),
    ]
    operands = from_array(values, dtype, device), from_array(bins, dtypes.int64, device)
    fusion.launch(gather_scatter.add_at_once, outputs, *operands, batch=1, wraps=False)
    if not np.array_equal(to_array(sums), np.bincount(bins, values)):
        raise ArithmeticError("they gave wrong values")
