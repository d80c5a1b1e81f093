"""When two arrays count as equal. `torch.testing`, `torchless compare` and the project's tests all ask here.

It needs only numpy, since it also runs beside real PyTorch.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

# (rtol, atol), as `torch.testing.assert_close` documents them. Other dtypes are compared exactly.
_TOLERANCES = {
    "float16": (1e-3, 1e-5),
    "bfloat16": (1.6e-2, 1e-5),
    "float32": (1.3e-6, 1e-5),
    "float64": (1e-7, 1e-7),
    "complex32": (1e-3, 1e-5),
    "complex64": (1.3e-6, 1e-5),
    "complex128": (1e-7, 1e-7),
}


@dataclass(frozen=True)
class Mismatch:
    """How far the elements that are out of tolerance are from the expected ones."""

    count: int
    total: int
    absolute: float
    absolute_index: tuple[int, ...]
    relative: float
    relative_index: tuple[int, ...]
    rtol: float
    atol: float

    def __str__(self) -> str:
        exact = self.rtol == self.atol == 0
        lines = [f"Mismatched elements: {self.count} / {self.total} ({self.count / self.total:.1%})"]
        for kind, error, index, allowed in (
            ("absolute", self.absolute, self.absolute_index, self.atol),
            ("relative", self.relative, self.relative_index, self.rtol),
        ):
            limit = "" if exact else f" (up to {allowed} allowed)"
            lines.append(f"Greatest {kind} difference: {error} at index {index}{limit}")
        return "\n".join(lines)


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def default_tolerances(dtype: object) -> tuple[float, float]:
    return _TOLERANCES.get(dtype_name(dtype), (0.0, 0.0))


def to_array(tensor: Any) -> np.ndarray:
    """A copy of a tensor's values, widened where numpy lacks the dtype. The tensor's own memory stays private."""
    name = dtype_name(tensor.dtype)
    tensor = tensor.detach()
    tensor = tensor.float() if name == "bfloat16" or name.startswith("float8") else tensor.clone()
    return tensor.cpu().numpy()


def mismatch(
    actual: np.ndarray, expected: np.ndarray, rtol: float, atol: float, equal_nan: bool = True
) -> Mismatch | None:
    """None where `|actual - expected| <= atol + rtol * |expected|` throughout. The shapes must be equal."""
    shape = expected.shape
    actual, expected = actual.reshape(-1), expected.reshape(-1)
    wide = np.result_type(actual, expected, np.float64)
    with np.errstate(all="ignore"):
        if wide.kind == "f" and actual.dtype.kind in "iu" and expected.dtype.kind in "iu":
            # Subtract before widening: float64 cannot tell large integers apart. The wrap-around is exact.
            high, low = np.maximum(actual, expected), np.minimum(actual, expected)
            absolute = (high.astype(np.uint64) - low.astype(np.uint64)).astype(wide)
        else:
            absolute = np.abs(actual.astype(wide) - expected.astype(wide))
        size = np.abs(expected.astype(wide))
        close = (actual == expected) | (np.isfinite(absolute) & (absolute <= atol + rtol * size))
        if equal_nan:
            close |= np.isnan(actual) & np.isnan(expected)
        if close.all():
            return None
        absolute, relative = np.where(close, 0, absolute), np.where(close, 0, absolute / size)

    def worst(errors: np.ndarray) -> tuple[float, tuple[int, ...]]:
        at = errors.argmax()
        return float(errors[at]), tuple(map(int, np.unravel_index(at, shape)))

    return Mismatch(int((~close).sum()), close.size, *worst(absolute), *worst(relative), rtol, atol)
