"""The file of one run, as JSON lines: a header, the calls in the order in which they returned, and an end mark."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from torchless.errors import CommandError
from torchless.porting.compare.fingerprint import Fingerprint

FORMAT, VERSION = "torchless-recording", 1
END = '"end"\n'


@dataclass(frozen=True)
class Header:
    torch: str
    command: list[str]
    seed: int
    ops: bool

    def to_line(self) -> str:
        return json.dumps({"format": FORMAT, "version": VERSION, **vars(self)}) + "\n"


@dataclass(frozen=True)
class Call:
    key: str  # the same in another run of the program
    module: str
    module_type: str
    op: str | None  # None for the call of the module itself
    required: bool  # a run without this call took another path; the others may depend on how torch is implemented
    source: str  # the nearest line outside torch
    user_source: str  # the nearest line outside installed packages
    input_shapes: list[list[int]]
    outputs: list[Fingerprint]

    def to_line(self) -> str:
        return json.dumps(vars(self), default=Fingerprint.to_json, separators=(",", ":")) + "\n"


def read_header(path: Path) -> Header:
    with path.open("rb") as file:
        line = file.readline(1 << 20)
    try:
        fields = json.loads(line)
        if fields.pop("format") == FORMAT:
            if (version := fields.pop("version")) != VERSION:
                raise CommandError(f"{path} has version {version} and this torchless reads {VERSION}: record it again")
            return Header(**fields)
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise CommandError(f"{path} was not written by `torchless record`")


def read_calls(path: Path, may_be_cut: bool = False) -> Iterator[Call]:
    with path.open(encoding="ascii", errors="replace") as file:
        file.readline()
        for number, line in enumerate(file, 2):
            if line == END:
                return
            if not line.endswith("\n"):
                break
            try:
                fields = json.loads(line)
                yield Call(**fields | {"outputs": [Fingerprint.from_json(output) for output in fields["outputs"]]})
            except (ValueError, KeyError, TypeError) as error:
                raise CommandError(f"{path} is damaged at line {number}: record it again") from error
    if not may_be_cut:
        raise CommandError(f"{path} is cut short: record it again")
