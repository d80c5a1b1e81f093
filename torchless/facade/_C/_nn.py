"""What `Module.to` needs."""

from typing import Any

from torchless.core.ops.copying import parse_to


def _parse_to(*args: Any, **kwargs: Any) -> tuple[Any, Any, bool, Any]:
    """The device, dtype, `non_blocking` and memory format that the arguments of `to` name."""
    device, dtype, non_blocking, copy, memory_format = parse_to(*args, **kwargs)
    if copy:
        raise RuntimeError(".to() does not accept copy argument")
    return device, dtype, non_blocking, memory_format
