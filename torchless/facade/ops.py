"""The operators that `torch.library` defined, as `torch.ops.namespace.name`. There is no ATen."""

from typing import Any

from torch.library import OPERATORS


class _OpNamespace:
    def __init__(self, name: str) -> None:
        self.name = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or f"{self.name}::{name}" not in OPERATORS:
            raise AttributeError(f"'_OpNamespace' has no operator '{name}': torchless has only those of torch.library")
        return OPERATORS[f"{self.name}::{name}"]


def load_library(path: str) -> None:
    from torchless import extensions

    extensions.load_library(path)


def __getattr__(name: str) -> _OpNamespace:
    if name.startswith("__"):
        raise AttributeError(name)
    return _OpNamespace(name)
