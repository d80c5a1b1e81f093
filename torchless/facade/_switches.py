"""Sets a module's switches for the length of a block."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def switched(switches: dict[str, Any], values: dict[str, Any]) -> Iterator[None]:
    if unknown := values.keys() - switches.keys():
        raise TypeError(f"flags() got an unexpected keyword argument '{unknown.pop()}'")
    before = {name: switches[name] for name in values}
    switches.update(values)
    try:
        yield
    finally:
        switches.update(before)


def patcher(switches: dict[str, Any]) -> Callable[..., Any]:
    """A settings module's `patch`, which takes a name and a value, a dictionary, or keywords."""

    def patch(first: Any = (), second: Any = None, **keywords: Any) -> Any:
        values = dict({first: second} if isinstance(first, str) else first, **keywords)
        for name in values.keys() - switches.keys():  # PyTorch's other settings get their defaults on first use
            getattr(sys.modules[switches["__name__"]], name)
        return switched(switches, values)

    return patch
