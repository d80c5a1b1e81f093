"""The handle that every `register_*_hook` method returns."""

import itertools
import weakref
from collections import OrderedDict
from typing import Any, Self

__all__ = ["RemovableHandle"]

_ids = itertools.count()


class RemovableHandle:
    """Removes the entry `id` from a dictionary of hooks, and from the dictionaries that hold its options."""

    def __init__(self, hooks_dict: Any, *, extra_dict: Any = None) -> None:
        extras = [extra_dict] if isinstance(extra_dict, dict) else extra_dict or []
        self.id = next(_ids)
        self._watch(hooks_dict, extras)

    def _watch(self, hooks: Any, extras: list[Any]) -> None:
        self.hooks_dict_ref = weakref.ref(hooks)
        self.extra_dict_ref = tuple(weakref.ref(extra) for extra in extras)

    def remove(self) -> None:
        for ref in (self.hooks_dict_ref, *self.extra_dict_ref):
            if (entries := ref()) is not None:
                entries.pop(self.id, None)

    def __getstate__(self) -> tuple[Any, ...]:
        return self.hooks_dict_ref(), self.id, tuple(ref() for ref in self.extra_dict_ref)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        hooks, self.id, *rest = state
        extras = rest[0] if rest and rest[0] else ()
        self._watch(OrderedDict() if hooks is None else hooks, [extra for extra in extras if extra is not None])
        while next(_ids) < self.id:  # a handle from another process must not share its id with a later one
            pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.remove()
