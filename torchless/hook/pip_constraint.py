"""The constraint that makes pip settle on releases which accept the placeholder, instead of replacing it."""

import configparser
import os
import re
import sys
from pathlib import Path

from torchless.errors import CommandError
from torchless.hook.metadata import TORCH_VERSION

_CONFIG_NAME = "pip.ini" if os.name == "nt" else "pip.conf"
_SECTION = r"^\[install\][^\n]*\n"
_KEY = rf"{_SECTION}(?:(?!\[)[^\n]*\n)*?[ \t]*constraint[ \t]*[=:]"


class PipConstraint:
    """A constraints file in `folder`, and its name in the environment's own pip configuration."""

    def __init__(self, folder: Path) -> None:
        self.file = folder / "torchless-constraints.txt"
        self.config = Path(sys.prefix, _CONFIG_NAME)
        self._entry = self.file.as_uri()  # pip splits the setting at spaces, which a URI has none of

    def write_file(self) -> None:
        self.file.write_text(f"# Written by `torchless install`.\ntorch=={TORCH_VERSION}\n")

    def add(self) -> None:
        self.remove()
        own, inherited = _constraints([self.config], "install"), _constraints([*_outer_configs(), self.config])
        self.write_file()
        # pip takes a setting from one place only, so ours must pass on those that it hides.
        if inherited and not own:
            names = (name if "://" in name else Path(name).absolute().as_uri() for name in inherited)
            with self.file.open("a") as stream:
                stream.writelines(["# From your own pip settings:\n", *(f"--constraint {name}\n" for name in names)])
        text = self._text()
        newline = "\r\n" if "\r\n" in text else "\n"
        if found := re.search(_KEY, text, re.MULTILINE | re.IGNORECASE):
            self._write(f"{text[: found.end()]} {self._entry} {text[found.end() :]}")
        elif found := re.search(_SECTION, text + newline, re.MULTILINE):
            head, rest = (text + newline)[: found.end()], text[found.end() :]
            indent = re.match(r"(?:[ \t]*(?:[#;].*)?\r?\n)*([ \t]*)", rest)[1]  # type: ignore[index]
            self._write(f"{head}{indent}constraint = {self._entry}{newline}{rest}")
        else:
            self._write(f"{text}{newline if text else ''}[install]{newline}constraint = {self._entry}{newline}")

    def remove(self) -> list[str]:
        """Returns what was removed."""
        removed = []
        if self._entry in (text := self._text()):
            entry = re.escape(self._entry)
            if _constraints([self.config], "install") == [self._entry]:
                line = rf"[ \t]*constraint[ \t]*[=:]\s*{entry}[ \t]*\r?\n?"
                text = re.sub(rf"(?:\r?\n)?\[install\]\r?\n{line}\s*\Z|{line}", "", text)
            self._write(re.sub(rf" ?{entry} ?", "", text))
            removed.append(f"the constraint in {self.config}")
        if self.file.exists():
            self.file.unlink()
            removed.append(str(self.file))
        return removed

    def overridden_by(self) -> str | None:
        """The environment variable, if any, that takes precedence over the environment's configuration."""
        if (named := os.environ.get("PIP_CONSTRAINT")) and self.file.name not in named:
            return "PIP_CONSTRAINT"
        config = os.environ.get("PIP_CONFIG_FILE")
        return (
            "PIP_CONFIG_FILE" if config and (config == os.devnull or _constraints([Path(config)], "install")) else None
        )

    def _text(self) -> str:
        return os.fsdecode(self.config.read_bytes()) if self.config.exists() else ""

    def _write(self, text: str) -> None:
        if text:
            self.config.write_bytes(os.fsencode(text))
        else:
            self.config.unlink()


def _outer_configs() -> list[Path]:
    """The files that pip reads besides the environment's own, with the lowest precedence first."""
    home, variable = Path.home(), os.environ.get
    if os.name == "nt":
        shared, own = [Path(variable("PROGRAMDATA", ""), "pip")], [home / "pip", Path(variable("APPDATA", ""), "pip")]
    elif sys.platform == "darwin":
        support = "Library/Application Support/pip"
        shared, own = [Path("/", support)], [home / ".pip", home / ".config/pip", home / support]
    else:
        shared = [*(Path(each, "pip") for each in (variable("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")), Path("/etc")]
        own = [home / ".pip", Path(variable("XDG_CONFIG_HOME") or home / ".config", "pip")]
    if os.path.exists(named := variable("PIP_CONFIG_FILE", "")):
        return [*(folder / _CONFIG_NAME for folder in shared), Path(named)]
    return [folder / _CONFIG_NAME for folder in shared + own]


def _constraints(configs: list[Path], *sections: str) -> list[str]:
    """The constraints that `pip install` would take from these files."""
    parser = configparser.RawConfigParser()
    try:
        parser.read(configs)
    except (configparser.Error, UnicodeDecodeError) as error:
        raise CommandError(f"pip's configuration cannot be read: {error}") from None
    values = (parser.get(section, "constraint", fallback="").split() for section in sections or ("install", "global"))
    return next(filter(None, values), [])
