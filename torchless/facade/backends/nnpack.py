"""NNPACK is never used, so its switch only keeps its value."""

from contextlib import AbstractContextManager

from torch._switches import switched

_switch = {"enabled": True}


def is_available() -> bool:
    return False


def set_flags(_enabled: bool) -> tuple[bool]:
    before, _switch["enabled"] = _switch["enabled"], _enabled
    return (before,)


def flags(enabled: bool = False) -> AbstractContextManager[None]:
    return switched(_switch, {"enabled": enabled})
