"""Following imports, without running them, to a package that torchless hides."""

import ast
import functools
import itertools
import re
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

from torchless.hook.extensions import is_hidden

_ALWAYS_FINE = {*sys.stdlib_module_names, "torch", "torchless", "numpy", "tinygrad"}
# Parsing thousands of dependencies' files would take minutes. An import at the start of a line is unconditional, once
# strings and comments are passed over.
_IMPORT = r"\n((?:import|from)\b(?:\\\n|\((?:#.*+|[^)#])*+\)|[^\n(#])*+)"
_STRINGS = (rf"{q * 3}(?:[^{q}\\]++|\\[\s\S]|{q}(?!{q * 2}))*+{q * 3}|{q}(?:[^{q}\\\n]++|\\[\s\S])*+{q}" for q in "\"'")
_TOKEN = re.compile("|".join([_IMPORT, "#.*", *_STRINGS]))


class _Module(NamedTuple):
    name: str
    folder: str | None  # of the script, if the module lies there and not on `sys.path`


class ImportFollower:
    """Only a module's unconditional imports count: those run whenever it is imported."""

    def __init__(self) -> None:
        self._harmless: set[_Module] = set()
        self._is_hidden = functools.cache(is_hidden)
        self._find, self._needs = functools.cache(self._find_file), functools.cache(self._read_needs)

    def refused(self, name: str, folder: str | None) -> str | None:
        """The hidden package that an import of `name` by a script in `folder` stops at. `name` may end in a member."""
        if name.startswith("."):  # the importer's own package, which is scanned by itself
            return None
        waiting = [self._module(name, folder)]
        seen = set(waiting)
        while waiting:
            if self._is_hidden(top := (module := waiting.pop()).name.partition(".")[0]):
                return top
            if top not in _ALWAYS_FINE and module not in self._harmless:
                waiting += (new := [each for each in self._needs(module) if each not in seen])
                seen.update(new)
        self._harmless |= seen
        return None

    def _module(self, name: str, folder: str | None) -> _Module:
        is_beside = folder is not None and self._find(_Module(name.partition(".")[0], folder)) is not None
        return _Module(name, folder if is_beside else None)

    def _find_file(self, module: _Module) -> tuple[str, list[str]] | None:
        """Its source, if it has any, and the folders of its submodules."""
        package, _, last = module.name.rpartition(".")
        if package:
            _, folders = self._find(module._replace(name=package)) or ("", [])
        else:
            folders = [module.folder] if module.folder else sys.path
        if (spec := PathFinder.find_spec(last, folders)) is None:
            return None
        if spec.origin is None and not package and module.folder and PathFinder.find_spec(last):
            return None  # a plain folder does not shadow an installed package
        return spec.origin or "", list(spec.submodule_search_locations or ())

    def _read_needs(self, module: _Module) -> list[_Module]:
        """Its package, and what it imports."""
        package = module.name.rpartition(".")[0]
        path, folders = self._find(module) or ("", [])
        names = _unconditional_imports(Path(path), module.name if folders else package) if path.endswith(".py") else ()
        return [self._module(name, module.folder) for name in dict.fromkeys((package, *names)) if name]


def _unconditional_imports(path: Path, package: str) -> Iterator[str]:
    try:
        text = "\n" + path.read_text("utf-8-sig", "replace")
        last = max(text.rfind("\nimport "), text.rfind("\nfrom "))
        tokens = itertools.takewhile(lambda token: token.start() <= last, _TOKEN.finditer(text))
        statements = ast.parse("\n".join(token[1] for token in tokens if token[1])).body
    except (OSError, SyntaxError, ValueError):
        return  # Python will say so; it is no matter of PyTorch's
    for node in statements:
        if isinstance(node, ast.Import):
            yield from (module.name for module in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package.rsplit(".", node.level - 1)[0] if node.level else ""
            yield from (".".join(filter(None, (base, node.module, item.name))) for item in node.names)
