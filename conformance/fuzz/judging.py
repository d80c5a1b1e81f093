"""Whether two runs of a program agree."""

from typing import NamedTuple

import numpy as np
from execution import Value

_ROUNDING = {"float16": 1e-3, "bfloat16": 8e-3, "float32": 1e-5, "float64": 1e-11}
Run = dict[str, Value]


class Mismatch(NamedTuple):
    kind: str  # a shorter program must keep it
    words: str


def _wrong_values(ours: Value, theirs: Value, exact: Value, rounding: float) -> str | None:
    """An inexact value may be off by a few times PyTorch's own error against float64, and a few roundings."""
    got, wanted, true = (value.array.astype(np.float64) for value in (ours, theirs, exact))
    allowed = 0.0
    if rounding:
        finite = np.isfinite(true) & np.isfinite(wanted)
        got = np.where(np.isfinite(true) & ~finite, wanted, got)  # where PyTorch overflows, it is no yardstick
        allowed = 4 * np.abs(wanted[finite] - true[finite]).max(initial=0)
        allowed += 3 * rounding * np.abs(true[finite]).max(initial=1)
    wrong = ~np.isclose(got, wanted, rtol=0, atol=allowed, equal_nan=True)
    if not wrong.any():
        return None
    at = tuple(np.argwhere(wrong)[0].tolist())
    return f"{wrong.sum()} values differ, at {at} {got[at]} for {wanted[at]} (allowed {allowed:.2g})"


def first_mismatch(ours: Run | str, theirs: Run, exact: Run, text: str, with_strides: bool) -> Mismatch | None:
    if isinstance(ours, str):
        return Mismatch("error " + "".join(filter(str.isalpha, ours.partition(": ")[2][:40])), ours)
    present = text + "".join(value.dtype for value in theirs.values())
    coarsest = max((rounding for dtype, rounding in _ROUNDING.items() if dtype in present), default=0.0)
    for name, wanted in reversed(theirs.items()):
        if (got := ours.get(name)) is None:
            return Mismatch("missing", f"{name} is None")
        if (got.dtype, got.array.shape) != (wanted.dtype, wanted.array.shape):
            return Mismatch("type", f"{name}: {got.dtype}{got.array.shape} for {wanted.dtype}{wanted.array.shape}")
        is_inexact = name[0] != "v" and "float" in got.dtype
        if words := _wrong_values(got, wanted, exact[name], coarsest * is_inexact):
            return Mismatch(f"values {name[0]}", f"{name} {got.dtype}{got.array.shape}: {words}")
        if with_strides and name[0] != "g" and got.strides != wanted.strides:
            return Mismatch("strides", f"{name} {got.array.shape}: strides {got.strides} for {wanted.strides}")
    return None
