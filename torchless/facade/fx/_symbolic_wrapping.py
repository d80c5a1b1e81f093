"""Functions whose calls are recorded as one node each, instead of being traced through."""

import builtins
import contextlib
import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

from torch.fx.proxy import first_proxy

_wrapped: dict[tuple[int, str], dict[str, Any]] = {}  # a module's globals, by their identity and a name in them
_LEAVES = "__leaves__"


def wrap(fn_or_name: Any) -> Any:
    """Make each call of a function, by its name in the calling module, one node."""
    scope = sys._getframe(1).f_globals
    _wrapped[id(scope), fn_or_name if isinstance(fn_or_name, str) else fn_or_name.__name__] = scope
    return fn_or_name


def keep_as_leaves(scope: dict[str, Any], functions: Iterable[Any]) -> None:
    """For the globals of a graph's own source, which may be traced again."""
    scope[_LEAVES] = set(map(id, functions))


def _recorded(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if (proxy := first_proxy((args, kwargs))) is None:
            return function(*args, **kwargs)
        result = proxy.tracer.create_proxy("call_function", function, args, kwargs)
        result.node.meta["is_wrapped"] = True
        return result

    return call


class Wrapping(contextlib.ExitStack):
    """Replaces such functions in their callers' globals, until it is closed."""

    def __init__(self, automatic: set[int]) -> None:
        super().__init__()
        self._automatic = automatic
        self._searched: set[int] = set()
        for (_, name), scope in _wrapped.items():
            self._replace(scope, name)

    def _replace(self, scope: dict[str, Any], name: str) -> None:
        if name in scope:
            self.callback(scope.update, {name: scope[name]})
            scope[name] = _recorded(scope[name])
        elif hasattr(builtins, name):
            self.callback(scope.pop, name)
            scope[name] = _recorded(getattr(builtins, name))

    def search(self, scope: dict[str, Any]) -> None:
        """Replace those of the tracer's own choice, under whatever names `scope` has them."""
        if id(scope) not in self._searched:
            self._searched.add(id(scope))
            for name, value in list(scope.items()):
                if id(value) in scope.get(_LEAVES, ()) or (id(value) in self._automatic and name[0] != "_"):
                    self._replace(scope, name)
