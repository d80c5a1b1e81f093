"""Kernels run on our own thread pool."""


def is_available() -> bool:
    return False
