"""`torchless scan`."""

import argparse
import os
import sys
import textwrap
from dataclasses import asdict

from torchless.cli.output import add_command, print_heading, print_json, print_table, printable
from torchless.errors import CommandError

_HEADINGS = {
    "unsupported": "Unsupported",
    "possibly_unsupported": "Unsupported if the object is a tensor",
    "leaves_gpu": "May leave the GPU, to be computed on the CPU",
    "guarded": "Unsupported, but the code checks first",
}


def add_commands(commands: argparse._SubParsersAction) -> None:
    parser = add_command(commands, "scan", scan)
    parser.add_argument("targets", nargs="+", metavar="PATH_OR_PACKAGE")
    parser.add_argument("--all", action="store_true", help="list every place, not only the first of each name")


def scan(options: argparse.Namespace) -> int:
    """List the torch names in some code that torchless lacks.

    Reads Python files and notebooks without running them. Exits with 1 if something is unsupported.
    """
    from tqdm import tqdm

    from torchless.porting import scan as scanner
    from torchless.porting.scan.sources import find_sources

    paths = dict.fromkeys(path for target in options.targets for path in find_sources(target))
    result = scanner.scan(tqdm(paths, "Scanning", unit=" files", leave=False, disable=None))  # only on a terminal
    if result.files == sum(problem.place.cell is None for problem in result.unreadable):
        raise CommandError(f"nothing could be read: {result.unreadable[0].place}: {result.unreadable[0].reason}")
    unsupported = sum(finding.status == "unsupported" for finding in result.findings)
    if options.json:
        print_json(asdict(result) | {"blind_spots": scanner.BLIND_SPOTS})
        return int(unsupported > 0)

    # A pipe gets whole paths. In a terminal they would wrap, so the folder that they share is said once.
    files = {place.file for finding in result.findings for place in finding.places}
    if folder := _shared_folder(files) if sys.stdout.isatty() else "":
        print(f"In {printable(folder)}\n")
    for status, heading in _HEADINGS.items():
        rows: list[tuple[object, ...]] = []
        for finding in result.findings:
            if finding.status == status:
                first, *others = (str(place).removeprefix(folder) for place in finding.places)
                rows.append((len(finding.places), finding.name + " (raises on use)" * finding.imports, first))
                rows += [("", "", place) for place in others if options.all]
        if rows:
            print_heading(heading)
            print_table(rows, ("uses", "name", "where" if options.all else "first use"))
            print()
    if result.unreadable:
        print_heading("Not scanned")
        print_table((problem.place, problem.reason) for problem in result.unreadable)
        print()
    print(f"Files: {result.files}. Names: {result.supported_names} supported, {unsupported} unsupported.")
    print(textwrap.fill(scanner.BLIND_SPOTS, 100))
    return int(unsupported > 0)


def _shared_folder(files: set[str]) -> str:
    """With its closing separator, or empty."""
    folder = min(files, default="")
    while folder and not (folder.endswith(os.sep) and max(files).startswith(folder)):
        folder = folder[:-1]
    return folder
