"""One budget for all that is remembered by shapes and layouts, so that changing shapes cannot grow the process.

When it is spent, every such cache is emptied. What is still in use is then worked out again, and nothing is compiled.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torchless.engine import signals

Function = TypeVar("Function", bound=Callable[..., Any])

BUDGET = 1 << 17  # in entries, of about 400 bytes each
_spent = 0
_clearers: list[Callable[[], None]] = []


def charge(entries: int = 1) -> None:
    global _spent
    _spent += entries
    if _spent > BUDGET:
        _spent = 0
        with signals.held():  # the callbacks of weak dictionaries would swallow Ctrl-C
            for clear in _clearers:
                clear()


def with_caches(clear: Callable[[], None]) -> None:
    """Call it whenever the caches are emptied."""
    _clearers.append(clear)


def shape_cache(function: Function) -> Function:
    """`functools.cache` within the budget. Both the cache and the function are kept for good."""

    @functools.cache
    @functools.wraps(function)
    def cached(*args: Any, **kwargs: Any) -> Any:
        charge()
        return function(*args, **kwargs)

    _clearers.append(cached.cache_clear)
    return cast(Function, cached)


def shape_table() -> dict[Any, Any]:
    """A dictionary that is emptied with the caches. Its owner calls `charge` for each entry."""
    table: dict[Any, Any] = {}
    _clearers.append(table.clear)
    return table
