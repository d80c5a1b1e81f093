"""Adds an entry to `constraint` under `[install]` in a pip.conf, and takes it out, leaving every other byte."""

import configparser
import io
import re
from collections.abc import Iterator

_NOTE = "# Added by `torchless install`."
_BREAK = r"(?:\r\n|\r|\n)"
_LINE = re.compile(r"(?<![^\r\n])(?P<indent>[^\S\r\n]*)(?P<content>[^\s#;][^\r\n]*)")  # neither blank nor a comment


def _normal(key: str) -> str:
    return key.strip().lower().replace("_", "-").removeprefix("--")


def settings(text: str, source: str) -> dict[tuple[str, str], list[str]]:
    """The words of each setting, by its section and its name as pip spells it."""
    (parser := configparser.RawConfigParser()).read_file(io.StringIO(text, newline=None), source)
    return {(name, _normal(key)): value.split() for name in parser.sections() for key, value in parser.items(name)}


def _statements(text: str) -> Iterator[tuple[str | None, str | None, re.Match[str]]]:
    """The section, key and line of each header and setting. A line indented beyond a key continues its value."""
    section, key, depth = None, None, 0
    for line in _LINE.finditer(text):
        if key is None or len(line["indent"]) <= depth:
            header, depth = configparser.RawConfigParser.SECTCRE.match(line["content"]), len(line["indent"])
            section, key = (header["header"], None) if header else (section, re.split("[=:]", line["content"])[0])
            yield section, key, line


def _own_setting(text: str) -> int | None:
    """Where its value starts."""
    starts = [
        line.start("content") + len(key) + 1
        for section, key, line in _statements(text)
        if section == "install" and key and _normal(key) == "constraint"
    ]
    return starts[-1] if starts else None


def with_entry(text: str, entry: str) -> str:
    newline = found[0] if (found := re.search(_BREAK, text)) else "\n"
    if start := _own_setting(text):
        return f"{text[:start]} {entry} {text[start:]}"
    if header := next((line for section, _, line in _statements(text) if section == "install"), None):
        end = header.end()
        start_of_line = newline + (_LINE.search(text, end) or header)["indent"]  # or the next line would continue ours
        return f"{text[:end]}{start_of_line}{_NOTE}{start_of_line}constraint = {entry}{text[end:]}"
    return f"{text}{newline if text else ''}[install]{newline}constraint = {entry}{newline}"


def without_entry(text: str, entry: str) -> str:
    """It also serves for a file that was edited since, or that pip cannot read."""
    setting, note = f"constraint = {re.escape(entry)}", rf"{_BREAK}[^\S\r\n]*{re.escape(_NOTE)}"
    text = re.sub(rf"(?:{_BREAK}|\A)\[install\]{_BREAK}{setting}{_BREAK}*\Z", "", text)
    starts = {line.start() for _, _, line in _statements(text)}
    if found := re.search(rf"(?:{note})?{_BREAK}[^\S\r\n]*{setting}(?![^\r\n])", text):
        following = _LINE.search(text, found.end())
        if not following or following.start() in starts:  # no more entries were put under ours
            text = text[: found.start()] + text[found.end() :]
    return re.sub(rf"(?<=[=:]) {re.escape(entry)} | ?{re.escape(entry)}", "", re.sub(note, "", text))
