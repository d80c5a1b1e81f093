"""Tells when PyTorch would compile a function again for its arguments, for programs that make that an error."""

from collections.abc import Collection
from typing import Any

from torchless.core.tensor.layout import Layout

Signature = tuple[Any, ...]
has_marks = False
"""Whether some tensor's size was marked as dynamic."""


def _coarse(signature: Signature, with_sizes: bool) -> Signature:
    def part(value: Any) -> Any:
        if isinstance(value, Layout):
            return value.dtype, value.device, value.shape if with_sizes else len(value.shape)
        return type(value) if type(value) in (int, float) and not with_sizes else value

    return tuple(map(part, signature))


def is_new(signature: Signature, earlier: Collection[Signature], dynamic: bool | None) -> bool:
    """Without `dynamic`, sizes count only until they have changed once."""
    sized, unsized = ({_coarse(each, with_sizes) for each in earlier} for with_sizes in (True, False))
    is_static = dynamic is False or (dynamic is None and len(sized) == len(unsized) and not has_marks)
    return _coarse(signature, is_static) not in (sized if is_static else unsized)
