"""The names that TorchScript's annotations use."""

import types
import typing
from typing import Any, Dict, List, Optional, Tuple, Union  # noqa: F401, UP035

from torch import Tensor  # noqa: F401


class _BroadcastingList:
    """`BroadcastingList2[int]` is one number or a list of two."""

    def __class_getitem__(cls, kind: Any) -> Any:
        return kind | list[kind]


globals().update({f"BroadcastingList{length}": _BroadcastingList for length in range(1, 7)})


def _fits(value: Any, kind: Any) -> bool:
    """`isinstance`, which also looks inside containers."""
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if isinstance(kind, tuple) or origin in (Union, types.UnionType):
        return any(_fits(value, each) for each in members or kind)
    if not isinstance(value, origin or kind):
        return False
    if origin is dict:
        return all(_fits(key, members[0]) and _fits(item, members[1]) for key, item in value.items())
    if origin is tuple:
        return len(value) == len(members) and all(map(_fits, value, members))
    return origin is None or all(_fits(item, members[0]) for item in value)
