"""PyTorch's modules and names, as `tools/record_inventory.py` recorded them.

Each paragraph of the text files is a module, followed by its entries:

    name                      a function
    name:kind(details)        a class with its members, an enum, an error with its base, a constant, another value
    name=module[:original]    the same object as that one. `module:` is the module itself
    *name                     it is in `__all__`
    ~name                     only earlier releases have it. A module may be marked so too
    !module                   it is too deep inside PyTorch to be offered, and its names are not listed
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

_ENTRY = re.compile(r"([*~]?)(\w+)(?:=([\w.]+)(:\w*)?|:(\w+)(?:\((.*)\))?)?")


class Entry(NamedTuple):
    home: tuple[str, str]  # the module that defines the object, and its name there
    kind: str
    details: str
    is_exported: bool
    is_former: bool


@cache
def _paragraphs() -> dict[str, str]:
    paragraphs: dict[str, str] = defaultdict(str)
    for file in ("followed_release.txt", "other_releases.txt"):
        for paragraph in Path(__file__).with_name(file).read_text("utf-8").split("\n\n"):
            heading, _, text = paragraph.partition("\n")
            paragraphs[heading] += f" {text} "
    return dict(paragraphs)


def has_module(module: str) -> bool:
    return module in _paragraphs() or is_former_module(module)


def is_former_module(module: str) -> bool:
    return f"~{module}" in _paragraphs()


def is_left_out(module: str) -> bool:
    return f"!{module}" in _paragraphs()


def is_package(module: str) -> bool:
    return any(heading.lstrip("~!").startswith(f"{module}.") for heading in _paragraphs())


@cache
def entries(module: str) -> dict[str, Entry]:
    found = {}
    for text in (_paragraphs().get(module) or _paragraphs().get(f"~{module}", "")).split():
        mark, name, home, original, kind, details = _ENTRY.fullmatch(text).groups("")  # type: ignore[union-attr]
        place = (home or module, original[1:] if original else name)
        found[name] = Entry(place, kind or "function", details, mark == "*", mark == "~")
    return found


def aliases(home: tuple[str, str], modules: Iterable[str]) -> list[tuple[str, str]]:
    """The other places, in those modules, where PyTorch has the object that `home` defines."""
    mention = f"={home[0]}"
    holders = (each for each in modules if home[1] in (text := _paragraphs().get(each, "")) and mention in text)
    return [
        (each, key) for each in holders for key, entry in entries(each).items() if entry.home == home != (each, key)
    ]
