"""Answers as a PyTorch that was built without RPC."""


def is_available() -> bool:
    return False
