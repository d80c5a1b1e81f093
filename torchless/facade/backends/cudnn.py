"""cuDNN's switches."""

import contextlib
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from torch import _precision
from torchless.core.primitives import settings

enabled, benchmark, benchmark_limit = True, False, 10
_FLAGS = "enabled", "benchmark", "benchmark_limit", "deterministic", "allow_tf32", "fp32_precision"


class _Cudnn(ModuleType):
    allow_tf32, fp32_precision = _precision.older_switch("conv", "rnn", off="none"), _precision.switch("cudnn")

    @property
    def deterministic(self) -> bool:
        return settings.convolutions_are_deterministic

    @deterministic.setter
    def deterministic(self, value: bool) -> None:
        settings.convolutions_are_deterministic = value


class _Conv:
    fp32_precision = _precision.switch("conv")


class _Rnn:
    fp32_precision = _precision.switch("rnn")


conv, rnn = _Conv(), _Rnn()
sys.modules[__name__].__class__ = _Cudnn


def is_available() -> bool:
    return False


def version() -> None:
    return None


@contextlib.contextmanager
def flags(enabled: bool = False, **values: Any) -> Iterator[None]:
    if unknown := values.keys() - _FLAGS:
        raise TypeError(f"flags() got an unexpected keyword argument '{unknown.pop()}'")
    module, values = sys.modules[__name__], {"enabled": enabled, **values}
    before = {name: getattr(module, name) for name in values}
    try:
        for name, value in values.items():
            setattr(module, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(module, name, value)


def is_acceptable(tensor: Any) -> bool:
    return False
