"""The arguments of the commands that run a user's script."""

import argparse
from pathlib import Path

from torchless.errors import CommandError


def add_script(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", nargs=argparse.PARSER, metavar="SCRIPT", help="a Python file, then its own arguments")


def script_command(options: argparse.Namespace) -> list[str]:
    if not Path(options.script[0]).is_file():
        raise CommandError(f"there is no script at {options.script[0]}")
    return options.script


def output_file(text: str) -> Path:
    """Checked before a long run rather than after it, and absolute since the script may change the current folder."""
    path = Path(text).absolute()
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"cannot write a file at {text}")
    return path
