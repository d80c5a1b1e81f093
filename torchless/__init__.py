"""Run PyTorch programs on tinygrad, with no PyTorch installed.

This module may load while Python starts, so its names resolve on first use. That is also before pytest looks for
plugins, hence the marker PYTEST_DONT_REWRITE.
"""

__version__ = "0.1.0"

_HOMES = {
    "activate": "torchless.hook",
    "is_active": "torchless.hook",
    "register_op": "torchless.porting.custom_ops",
    "to_tinygrad": "torchless.porting.exchange",
    "from_tinygrad": "torchless.porting.exchange",
    "DeviceError": "torchless.errors",
    "UnsupportedError": "torchless.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'torchless' has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *_HOMES])
