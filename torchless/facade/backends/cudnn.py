"""cuDNN's switches."""

from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

from torch._switches import switched

enabled = allow_tf32 = True
benchmark = deterministic = False
benchmark_limit = 10
fp32_precision = "none"
conv, rnn = SimpleNamespace(fp32_precision="tf32"), SimpleNamespace(fp32_precision="tf32")


def is_available() -> bool:
    return False


def version() -> None:
    return None


def flags(enabled: bool = False, **values: Any) -> AbstractContextManager[None]:
    return switched(globals(), {"enabled": enabled, **values})
