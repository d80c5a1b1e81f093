"""The `torchless` command. Exit codes: 0 for success, 1 for a finding, 2 when the command could not do its job."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

import torchless
from torchless.cli import activation, compare, doctor, gpu, profile, scan
from torchless.errors import CommandError, DeviceError


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="torchless", description="Run PyTorch programs on tinygrad.", epilog=__doc__)
    parser.add_argument("--version", action="version", version=f"torchless {torchless.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (activation, scan, compare, profile, doctor, gpu):
        module.add_commands(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may lack letters that users' paths and names have
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    try:
        # Everything after `run` is Python's to parse.
        if arguments[:1] == ["run"] and arguments[1:] not in (["-h"], ["--help"]):
            return activation.run(arguments[1:])
        options = build_parser().parse_args(arguments)
        return options.command(options)
    except BrokenPipeError:  # as in `torchless scan . | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 2
    except (CommandError, DeviceError, OSError) as error:
        reason = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
        print(f"torchless: {reason}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
