"""Will it run? Finds the `torch` names in source code that torchless lacks, without running that code."""

import functools
import gc
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from torchless.porting.pytorch_names import pytorch_names
from torchless.porting.scan.imports import ImportFollower
from torchless.porting.scan.names import NameReader
from torchless.porting.scan.sources import parse, read_cells
from torchless.porting.support import Support, support_of

BLIND_SPOTS = (
    "A static scan cannot see names that are built at run time or re-exported by another module, the arguments and "
    "dtypes that an op is given, or what dependencies call once they are imported: scan those too. It cannot "
    "tell whether a line ever runs, or whether an object is a tensor."
)
_COMMON_METHODS = {name for kind in (np.ndarray, dict, list, set, str) for name in dir(kind)}


@dataclass(frozen=True)
class Place:
    file: str
    cell: int | None = None
    line: int | None = None

    def __str__(self) -> str:
        return self.file + (f":cell {self.cell}" if self.cell else "") + (f":{self.line}" if self.line else "")


@dataclass
class Finding:
    name: str
    status: str  # "unsupported", "leaves_gpu", "possibly_unsupported" (if the object is a tensor) or "guarded"
    places: list[Place]
    imports: bool = False  # an unsupported name that raises only when it is used


@dataclass
class Problem:
    place: Place
    reason: str


@dataclass
class Scan:
    files: int = 0
    supported_names: int = 0
    findings: list[Finding] = field(default_factory=list)
    unreadable: list[Problem] = field(default_factory=list)


def scan(paths: Iterable[Path]) -> Scan:
    result = Scan()
    uses: dict[tuple[str, bool], list[Place]] = defaultdict(list)
    not_tensor_methods, refused = set(_COMMON_METHODS), functools.cache(ImportFollower().refused)
    gc.disable()  # syntax trees have no cycles, and looking for some takes a third of the parser's time
    try:
        for path in paths:
            result.files += 1
            not_tensor_methods |= _read_file(path, uses, result.unreadable, refused)
    finally:
        gc.enable()

    places_of: dict[tuple[str, str], list[Place]] = defaultdict(list)
    refusing: set[str] = set()
    for (name, guarded), places in uses.items():
        missing = "guarded" if guarded else "unsupported"
        if name.startswith("."):
            if name[1:] in not_tensor_methods:
                continue
            name, missing = f"torch.Tensor{name}", "possibly_unsupported"
        support = Support.UNSUPPORTED if name.startswith("import ") else support_of(name)
        if support is Support.REFUSING:
            refusing.add(name)
        statuses = {Support.SUPPORTED: "supported", Support.LEAVES_GPU: "leaves_gpu"}
        places_of[name, statuses.get(support, missing)] += places
    for (name, status), places in sorted(places_of.items(), key=lambda entry: (-len(entry[1]), entry[0])):
        if status == "supported":
            result.supported_names += 1
        else:
            in_order = sorted(places, key=lambda place: (place.file, place.cell or 0, place.line or 0))
            result.findings.append(Finding(name, status, in_order, name in refusing))
    return result


def _read_file(
    path: Path, uses: dict[tuple[str, bool], list[Place]], problems: list[Problem], refused: Callable[..., str | None]
) -> set[str]:
    """Add to `uses` and `problems`, and return the names of the functions that the file defines."""
    try:
        cells = read_cells(path)
    except (OSError, SyntaxError, ValueError, LookupError) as error:
        problems.append(Problem(Place(str(path)), str(error)))
        return set()
    reader = NameReader()
    mentions_torch = any("torch" in source for _, source in cells)
    folder = None if (path.parent / "__init__.py").exists() else str(path.parent)  # where a script's imports look first
    for cell, source in cells:
        try:
            tree = parse(source)
            found = reader.read(tree)
        except (SyntaxError, ValueError, RecursionError) as error:
            place = Place(str(path), cell, getattr(error, "lineno", None))
            problems.append(Problem(place, f"{type(error).__name__}: {getattr(error, 'msg', error)}"))
            continue
        for name, line, guarded in dict.fromkeys(
            (_import_label(name, package), line, guarded)
            for name, line, guarded in reader.imports
            if (package := refused(name, folder))
        ):
            uses[name, guarded].append(Place(str(path), cell, line))
        for name, line, guarded in found if mentions_torch else ():
            if not name.startswith(".") or name[1:] in pytorch_names()["torch.Tensor"]:
                uses[name, guarded].append(Place(str(path), cell, line))
    return reader.defined


def _import_label(name: str, refused: str) -> str:
    top = name.partition(".")[0]
    return f"import {top}" if top == refused else f"import {top} (which imports {refused})"
