"""Packages decorate their rules for export with this when they are imported."""

from typing import Any


def parse_args(*arg_descriptors: str) -> Any:
    return lambda rule: rule
