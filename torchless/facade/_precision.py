"""The switches that allow TF32. One that is "none" follows the one above it."""

from typing import Any

from torchless.core.primitives import settings

_ABOVE = {"cudnn": "generic", "matmul": "cudnn", "conv": "cudnn", "rnn": "cudnn"}
_chosen = {"generic": "none", "cudnn": "none", "matmul": "none", "conv": "tf32", "rnn": "tf32"}


def in_force(name: str) -> str:
    return in_force(_ABOVE[name]) if _chosen[name] == "none" and name in _ABOVE else _chosen[name]


def choose(name: str, precision: str) -> None:
    if precision not in ("none", "ieee", "tf32", *["bf16"] * (name == "generic")):
        raise RuntimeError(f"{precision!r} is not a precision of {name}. Choose 'none', 'ieee' or 'tf32'.")
    _chosen[name] = precision
    settings.convolutions_allow_tf32 = in_force("conv") == "tf32"
    if (is_coarse := in_force("matmul") == "tf32") == (settings.matmul_precision == "highest"):
        settings.matmul_precision = "high" if is_coarse else "highest"


def switch(name: str) -> Any:
    """The property `fp32_precision`."""
    return property(lambda _: in_force(name), lambda _, precision: choose(name, precision))


def older_switch(*names: str, off: str) -> Any:
    """The property `allow_tf32`."""

    def allow(_: object, allowed: bool) -> None:
        for name in names:
            choose(name, "tf32" if allowed else off)

    return property(lambda _: in_force(names[0]) == "tf32", allow)
