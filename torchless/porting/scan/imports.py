"""Following imports, without running them, to a package that torchless hides."""

import ast
import functools
import sys
import warnings
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from torchless.hook.extensions import is_hidden

_ALWAYS_FINE = {*sys.stdlib_module_names, "torch", "torchless", "numpy", "tinygrad"}


class ImportFollower:
    """Only a module's unconditional imports count: those run whenever it is imported."""

    def __init__(self) -> None:
        self._needs: dict[str, list[str]] = {}
        self._is_hidden = functools.cache(is_hidden)

    def refused(self, name: str, folder: str | None) -> str | None:
        """The hidden package that an import of `name` by a script in `folder` stops at. `name` may end in a member."""
        if self._is_hidden(top := name.partition(".")[0]):
            return top
        if not top:  # the importer's own package, which is scanned by itself
            return None
        folders = [folder, *sys.path] if folder else sys.path
        waiting, seen = [name], {name}
        while waiting:
            if self._is_hidden(top := (wanted := waiting.pop()).partition(".")[0]):
                return top
            for spec in () if top in _ALWAYS_FINE else _specs(wanted, folders):
                waiting += (new := set(self._needed_by(spec)) - seen)
                seen |= new
        return None

    def _needed_by(self, spec: ModuleSpec) -> list[str]:
        if not (path := spec.origin or "").endswith(".py"):
            return []
        if path not in self._needs:
            self._needs[path] = list(_unconditional_imports(Path(path), spec.parent or ""))
        return self._needs[path]


def _specs(name: str, folders: list[str]) -> Iterator[ModuleSpec]:
    """Of the packages that lead to a module, and of the module."""
    parts = name.split(".")
    for count, part in enumerate(parts, 1):
        if (spec := PathFinder.find_spec(part, folders)) is None:
            return
        folders, spec.name = list(spec.submodule_search_locations or ()), ".".join(parts[:count])
        yield spec


def _unconditional_imports(path: Path, package: str) -> Iterator[str]:
    try:
        with warnings.catch_warnings(action="ignore"):
            statements = ast.parse(path.read_bytes()).body
    except (OSError, SyntaxError, ValueError, RecursionError):
        return  # Python will say so; it is no matter of PyTorch's
    for node in statements:
        if isinstance(node, ast.Import):
            yield from (module.name for module in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package.rsplit(".", node.level - 1)[0] if node.level else ""
            yield from (".".join(filter(None, (base, node.module, item.name))) for item in node.names)
