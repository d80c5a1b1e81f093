"""The public functions and classes of PyTorch's main namespaces, as `make record` listed them."""

from functools import cache
from pathlib import Path


@cache
def pytorch_names() -> dict[str, frozenset[str]]:
    paragraphs = (paragraph.split() for paragraph in Path(__file__).with_suffix(".txt").read_text().split("\n\n"))
    return {heading.rstrip(":"): frozenset(names) for heading, *names in paragraphs}
