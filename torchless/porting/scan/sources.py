"""Finding Python files and notebooks, and parsing them without running them."""

import ast
import json
import os
import re
import warnings
from collections.abc import Iterator
from importlib.machinery import PathFinder
from importlib.util import decode_source, find_spec
from pathlib import Path

from torchless.errors import CommandError

_SUFFIXES = (".py", ".pyw", ".ipynb")
_PYTHON_CELL_MAGICS = ("time", "timeit", "capture", "prun", "debug", "python", "python3", "writefile")
_TIMED_STATEMENT = re.compile(r"%(?:time|timeit|prun)\s+(?:-[nrp]\s*\d+\s+|-\w+\s+)*")
_IPYTHON_LINE = re.compile(r"(?:[\w\s,.]+=\s*)?[%!].*|\?.*|[\w.*]+\?\??\s*|(?:pip|conda|cd|ls)\s+[\w./~-].*")


def find_sources(target: str) -> list[Path]:
    """The files of a path, or of an installed package, which is not imported."""
    roots = [Path(target)] if os.path.exists(target) else _package_roots(target)
    files = [file for root in roots for file in (_walk(root) if root.is_dir() else [root])]
    if not files:
        raise CommandError(f"{target} has no Python files or notebooks")
    return files


def _package_roots(name: str) -> list[Path]:
    top, *rest = name.split(".")
    spec = find_spec(top) if top.isidentifier() else None
    for part in rest:
        spec = PathFinder.find_spec(part, list(spec.submodule_search_locations or [])) if spec else None
    if spec and spec.submodule_search_locations:
        return [Path(folder) for folder in spec.submodule_search_locations]
    if spec and spec.origin and spec.origin.endswith(_SUFFIXES):
        return [Path(spec.origin)]
    raise CommandError(f"{name} is neither a path nor an installed package")


def _walk(root: Path) -> Iterator[Path]:
    for folder, children, names in os.walk(root):
        children[:] = sorted(child for child in children if not _is_foreign(Path(folder, child)))
        yield from (Path(folder, name) for name in sorted(names) if name.lower().endswith(_SUFFIXES))


def _is_foreign(folder: Path) -> bool:
    is_environment = any(os.path.exists(folder / marker) for marker in ("pyvenv.cfg", "conda-meta"))
    return is_environment or folder.name.startswith(".") or folder.name == "node_modules"


def read_cells(path: Path) -> list[tuple[int | None, str]]:
    """A notebook's code cells with their positions from 1, or a Python file as one cell with none."""
    data = path.read_bytes()
    if path.suffix.lower() != ".ipynb":
        if data.startswith((b"\xff\xfe", b"\xfe\xff")):
            raise ValueError("it is UTF-16, which Python does not run; save it as UTF-8")
        return [(None, decode_source(data))]
    try:
        cells = enumerate(json.loads(data)["cells"], 1)
        return [(number, "".join(cell["source"])) for number, cell in cells if cell["cell_type"] == "code"]
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        raise ValueError(f"it is not a notebook in format 4 ({error})") from error


def parse(source: str) -> ast.Module:
    """Parse Python that may have IPython's magics and shell escapes in it. Line numbers are kept."""
    lines = re.split(r"\r\n|\r|\n", source)
    cell_magic = re.match(r"\s*%%(\w+)", source)
    if cell_magic and cell_magic[1] not in _PYTHON_CELL_MAGICS:
        return ast.Module([], [])
    with warnings.catch_warnings(action="ignore"):
        while True:
            try:
                return ast.parse("\n".join(lines))
            except SyntaxError as error:
                # Only a line that Python rejects is rewritten: `% 2` may also continue an expression.
                if not error.lineno or error.lineno > len(lines) or not _remove_magic(lines, error.lineno - 1):
                    raise


def _remove_magic(lines: list[str], index: int) -> bool:
    code = lines[index].lstrip()
    indent = lines[index].removesuffix(code)
    if timed := _TIMED_STATEMENT.match(code):
        lines[index] = indent + code[timed.end() :]
    elif _IPYTHON_LINE.fullmatch(code):
        last = index
        while lines[last].endswith("\\") and last + 1 < len(lines):
            last += 1
        lines[index : last + 1] = [indent + "pass"] + [""] * (last - index)
    else:
        return False
    return True
