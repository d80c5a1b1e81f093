"""The `reduction` argument of losses, and the two older arguments that it replaced."""

from __future__ import annotations

from torchless.core.lazy.observing import warn

NAMES = ("none", "mean", "sum")


def check(reduction: str) -> None:
    if reduction not in NAMES:
        raise ValueError(f"{reduction} is not a valid value for reduction")


def resolve(size_average: bool | None, reduce: bool | None, reduction: str, *also_valid: str) -> str:
    if size_average is None and reduce is None:
        if reduction not in also_valid:
            check(reduction)
        return reduction
    reduction = (
        "none" if reduce is not None and not reduce else "mean" if size_average is None or size_average else "sum"
    )
    warn(f"size_average and reduce args will be deprecated, please use reduction='{reduction}' instead.", stacklevel=3)
    return reduction
