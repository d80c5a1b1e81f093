"""Collectives go through MPI, and never through NCCL."""

from typing import Any


def is_available(tensors: Any) -> bool:
    return False
