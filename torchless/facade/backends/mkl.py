"""MKL is never used."""


def is_available() -> bool:
    return False
