"""`torchless compare` and `torchless record`."""

import argparse
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from torchless.cli.arguments import add_script, output_file, script_command
from torchless.cli.output import add_command, print_heading, print_json, print_table
from torchless.errors import CommandError
from torchless.files.replacing import put_in_place

_NO_CALLS = "no call could be compared: for a script that calls no nn.Module, use --ops"


def add_commands(commands: argparse._SubParsersAction) -> None:
    comparing, recording = add_command(commands, "compare", compare), add_command(commands, "record", record)
    sources = comparing.add_mutually_exclusive_group()
    for parser, group in ((comparing, sources), (recording, recording)):
        group.add_argument(
            "--reference", default=sys.executable, metavar="PYTHON", help="one with PyTorch (default: this one)"
        )
        parser.add_argument("--ops", action="store_true", help="every op, not only every module call")
        parser.add_argument("--seed", type=_seed, help="for torch, numpy and random (default: 0)")
        add_script(parser)
    sources.add_argument("--recording", type=Path, metavar="FILE", help="written by `torchless record`")
    comparing.add_argument("--tolerance", type=_tolerance, help="the relative error allowed (default: by dtype)")
    comparing.add_argument("--html", type=output_file, metavar="FILE", help="write a page with error against depth")
    recording.add_argument(
        "-o", "--output", type=output_file, metavar="FILE", help="default: SCRIPT's name + .recording"
    )


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError("must be an integer from 0 to 4294967295")
    return int(text)


def _tolerance(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 0 and under 1")
    return float(text)


def record(options: argparse.Namespace) -> int:
    """Save what a script computes under real PyTorch.

    `torchless compare --recording` then needs no PyTorch.
    """
    from torchless.porting.compare import recording, runs

    command = script_command(options)
    output = options.output or Path(Path(command[0]).stem + ".recording")
    # Beside its destination, which an unsuccessful run leaves as it was.
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=".torchless-") as folder:
        draft = Path(folder, "recording").absolute()
        runs.record_reference(options.reference, command, draft, options.seed or 0, options.ops)
        if not (calls := sum(1 for _ in recording.read_calls(draft))):
            raise CommandError(_NO_CALLS)
        put_in_place(draft, output)
    if options.json:
        print_json({"recording": str(output), "calls": calls, **asdict(recording.read_header(output))})
    else:
        print(f"Recorded {calls} calls in {output}.")
    return 0


def compare(options: argparse.Namespace) -> int:
    """Run a script under PyTorch and under torchless, and find the first difference.

    Exits with 0 if they agree, and with 1 if they diverge or the script fails only under torchless.
    """
    from torchless.porting.compare import findings, recording, runs
    from torchless.porting.compare.verdict import judge

    command = script_command(options)
    with tempfile.TemporaryDirectory(prefix="torchless-") as folder:
        ours, theirs = Path(folder, "torchless"), options.recording or Path(folder, "pytorch")
        if not options.recording:
            runs.record_reference(options.reference, command, theirs, options.seed or 0, options.ops)
        header = recording.read_header(theirs)
        for _ in recording.read_calls(theirs):  # damage is found before a long run, not after it
            pass
        if options.ops > header.ops or options.seed not in (None, header.seed):
            raise CommandError(f"{theirs} was recorded with seed {header.seed}, with{'out' * (not header.ops)} --ops")
        if header.command[1:] != command[1:]:
            print(f"torchless: warning: {theirs} was recorded with the arguments {header.command[1:]}", file=sys.stderr)
        status = runs.record_torchless(command, ours, header.seed, header.ops)
        calls = recording.read_calls(ours, may_be_cut=True), recording.read_calls(theirs)
        verdict = judge(*calls, options.tolerance, finished=not status)

    agree = not (status or verdict.divergence)
    if agree and not verdict.compared:
        raise CommandError(_NO_CALLS)
    if options.html:
        options.html.write_text(findings.page(verdict, status, command), "utf-8", errors="backslashreplace")
    if options.json:
        fields = {name: value for name, value in asdict(verdict).items() if name != "curve"}
        print_json({"agree": agree, "script_status": status, **fields})
    else:
        print_heading(findings.headline(verdict, status))
        print_table(findings.details(verdict))
    return int(not agree)
