"""`torchless profile`."""

import argparse
import contextlib
import os
import sys
import time
from collections.abc import Iterator
from typing import Any

from torchless import hook
from torchless.cli.arguments import add_script, output_file, script_command
from torchless.cli.output import add_command, print_heading, print_json, print_table
from torchless.porting.script import run_script


def add_commands(commands: argparse._SubParsersAction) -> None:
    parser = add_command(commands, "profile", profile)
    parser.add_argument(
        "--trace", type=output_file, default="trace.json", metavar="FILE", help="the Chrome trace (default: trace.json)"
    )
    parser.add_argument("--top", type=int, default=15, metavar="N", help="rows in each table (default: 15)")
    add_script(parser)


def profile(options: argparse.Namespace) -> int:
    """Run a script, and show where its time goes.

    Exits with 1 if the script fails.
    """
    command = script_command(options)
    hook.activate()
    import torch.profiler

    began = time.perf_counter()
    with _output_to_stderr(), torch.profiler.profile(with_modules=True) as profiler:
        status = run_script(command)
    seconds = time.perf_counter() - began
    profiler.export_chrome_trace(options.trace)

    averages = sorted(profiler.key_averages(), key=lambda average: -average.cpu_time_total)
    groups = {f"{kind}s": [_row(row) for row in averages if row.kind == kind] for kind in ("op", "module", "range")}
    result = {"script_status": status, "seconds": seconds, "trace": str(options.trace)}
    result |= {"engine": profiler.engine_totals(), **groups, "compiled": _compiled_calls()}
    if options.json:
        print_json(result)
    else:
        _print_profile(result, options.top)
    return int(status != 0)


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Keep standard output for the report, from the script's child processes too."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _row(average: Any) -> dict[str, Any]:
    return {
        "name": average.key,
        "calls": average.count,
        "ms": average.cpu_time_total / 1000,
        "compile_ms": average.compile_time_total / 1000,
        "read_backs": average.read_backs,
        "left_gpu": average.left_gpu,
    }


def _compiled_calls() -> dict[str, Any]:
    from torchless.capture import reports

    declined = [
        {"name": name, "reason": text, "file": file, "line": line} for name, (text, file, line) in reports.declined
    ]
    return {"recordings": dict(reports.recordings), "replays": dict(reports.replays), "declined": declined}


def _print_compiled(compiled: dict[str, Any]) -> None:
    if compiled["recordings"]:
        print_heading("Replayed under torch.compile, without their ops and modules")
        rows = ((count, compiled["replays"].get(name, 0), name) for name, count in compiled["recordings"].items())
        print_table(rows, ("recordings", "replays", "name"))
        print()
    if compiled["declined"]:
        print_heading("Not replayed")
        for row in compiled["declined"]:
            print(f"{row['name']}: it {row['reason']}" + (f" ({row['file']}:{row['line']})" if row["file"] else ""))
        print()


def _print_profile(result: dict[str, Any], top: int) -> None:
    for group in ("ops", "modules", "ranges"):
        if rows := result[group]:
            print_heading(f"{group.capitalize()}: the {min(top, len(rows))} slowest of {len(rows)}")
            cells = ((row["calls"], row["ms"], row["compile_ms"], row["name"]) for row in rows[:top])
            print_table(cells, ("calls", "ms", "of that compiling", "name"))
            print()

    _print_compiled(result["compiled"])

    def blamed(counter: str) -> str:
        worst = sorted((row for row in result["ops"] if row[counter]), key=lambda row: -row[counter])[:top]
        return " ".join([str(engine[counter]), *(f"({row['name']}: {row[counter]})" for row in worst)])

    engine = result["engine"]
    in_ops = sum(row["ms"] for row in result["ops"]) / 1000
    print_table(
        [
            ("time", f"{result['seconds']:.2f} s, of which {in_ops:.2f} s in ops"),
            ("compiling", f"{engine['build_seconds']:.2f} s, tracing and loading included"),
            ("kernels", f"{engine['compiled']} compiled, {engine['cache_hits']} from the cache"),
            ("read-backs", blamed("read_backs")),
            ("left the GPU", blamed("left_gpu")),
            ("trace", f"{result['trace']}, for Perfetto or chrome://tracing"),
        ]
    )
