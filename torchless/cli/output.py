"""What the commands share: the `--json` option, and tables that are readable in a terminal and plain in a pipe."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Iterable, Sequence

Command = Callable[[argparse.Namespace], int]
_WIDEST_PADDING = 48  # a longer cell pushes its own row aside, not the whole table


def add_command(commands: argparse._SubParsersAction, name: str, command: Command) -> argparse.ArgumentParser:
    """Add a command that has `--json`. Its help is its function's docstring."""
    description = command.__doc__ or ""
    parser = commands.add_parser(name, help=description.partition("\n")[0], description=description)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.set_defaults(command=command)
    return parser


def print_json(result: object) -> None:
    print(json.dumps(result, indent=2, allow_nan=False))


def printable(value: object) -> str:
    """Text from users' files must not act on their terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(value))


def print_heading(text: str) -> None:
    styled = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    print(f"\033[1m{text}\033[0m" if styled else text)


def print_table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> None:
    """Numbers are aligned right and everything else left."""
    values = list(rows)
    cells = [[f"{cell:.2f}" if isinstance(cell, float) else printable(cell) for cell in row] for row in values]
    lines = [header, *cells] if header else cells
    widths = [min(_WIDEST_PADDING, max(map(len, column))) for column in zip(*lines)]
    sides = [">" if isinstance(cell, int | float) else "<" for cell in (values[0] if values else header)]
    for line in lines:
        text = "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(line, sides, widths)).rstrip()
        (print_heading if line is header else print)(text)
