"""Tables of hooks, and the handle that every `register_*_hook` returns."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

Hook = Callable[..., Any]
Hooks = OrderedDict[int, Any]


class RemovableHandle:
    """Owns one key, `id`, in a table of hooks and in the side tables that describe those hooks."""

    __module__ = "torch.utils.hooks"
    next_id = 0

    def __init__(self, hooks_dict: Any, *, extra_dict: Any = None) -> None:
        self.id = RemovableHandle.next_id
        RemovableHandle.next_id += 1
        if extra_dict is None:
            extra_dict = []
        self._watch(hooks_dict, extra_dict if isinstance(extra_dict, list) else [extra_dict])

    def _watch(self, hooks: Any, side_tables: Any) -> None:
        self.hooks_dict_ref = weakref.ref(hooks)
        self.extra_dict_ref = tuple(weakref.ref(table) for table in side_tables)

    def remove(self) -> None:
        for reference in (self.hooks_dict_ref, *self.extra_dict_ref):
            table = reference()
            if table is not None:
                table.pop(self.id, None)

    def __getstate__(self) -> tuple[Any, ...]:
        return self.hooks_dict_ref(), self.id, tuple(reference() for reference in self.extra_dict_ref)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        hooks, self.id, side_tables = state
        RemovableHandle.next_id = max(RemovableHandle.next_id, self.id + 1)
        self._watch(OrderedDict() if hooks is None else hooks, [table for table in side_tables if table is not None])

    def __enter__(self) -> RemovableHandle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def add_hook(
    hooks: Hooks, hook: Hook, prepend: bool = False, options: Sequence[tuple[Hooks, bool]] = ()
) -> RemovableHandle:
    """Add `hook` to `hooks`, and its id to the dictionary of each option that is on."""
    handle = RemovableHandle(hooks, extra_dict=[ids for ids, _ in options])
    hooks[handle.id] = hook
    hooks.move_to_end(handle.id, last=not prepend)
    for ids, enabled in options:
        if enabled:
            ids[handle.id] = True
    return handle
