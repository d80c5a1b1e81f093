"""Whether the transformer layers may behave as on PyTorch's fast path, which leaves zeros at padded positions."""

_is_fastpath_enabled = True


def get_fastpath_enabled() -> bool:
    return _is_fastpath_enabled


def set_fastpath_enabled(value: bool) -> None:
    global _is_fastpath_enabled
    _is_fastpath_enabled = value
