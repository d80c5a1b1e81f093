"""`torchless gpu`."""

import argparse
import json
import os
import platform
import subprocess
import sys
from importlib import metadata
from importlib.util import find_spec
from typing import Any

from torchless.cli.output import add_command, print_heading, print_json, print_table
from torchless.errors import CommandError

_RUN_FILE = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
_COLUMNS = {"first_seconds": "first call, s", "eager_ms": "eager, ms", "compiled_ms": "compiled, ms"}
_COLUMNS |= {"gflops": "GFLOP/s", "gigabytes_per_second": "GB/s", "percent_of_peak": "% of peak"}


def add_commands(commands: argparse._SubParsersAction) -> None:
    parser = add_command(commands, "gpu", gpu)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="which to run; by default, all")
    parser.add_argument("--small", action="store_true", help="tiny sizes, for a slow device or a quick check")
    parser.add_argument("--reference", default=sys.executable, metavar="PYTHON", help="a Python that has PyTorch")


def gpu(options: argparse.Namespace) -> int:
    """Check the GPU's results against the CPU's, and time it beside PyTorch where that is installed.

    Weights are random, so nothing is downloaded. Exits with 1 if a result is wrong or a case fails.
    """
    ours = _ask(sys.executable, "1", "describe")
    if not ours.get("device"):
        raise CommandError(ours.get("failure", "there is no GPU; `torchless doctor` says why"))
    if unknown := set(options.cases) - set(ours["cases"]):
        raise CommandError(f"there is no case {unknown.pop()}; choose from {', '.join(ours['cases'])}")
    theirs = _ask(options.reference, "0", "describe")
    pytorch = theirs["version"] if theirs.get("device") and not theirs["is_torchless"] else None
    results, size = {}, "small" if options.small else "full"
    for case in options.cases or ours["cases"]:
        print(f"{case} ...", file=sys.stderr)
        results[case] = result = _ask(sys.executable, "1", "check", case, size)
        if pytorch and "eager_ms" in result:
            result["pytorch_ms"] = _ask(options.reference, "0", "time", case, size).get("eager_ms")
    if options.json:
        print_json({"device": ours["device"], "system": _system(), "size": size, "pytorch": pytorch, "cases": results})
    else:
        print_heading(f"{ours['device']}, {size} sizes")
        print_table([[name, value] for name, value in _system().items()])
        columns = _COLUMNS | ({"pytorch_ms": f"PyTorch {pytorch}, ms"} if pytorch else {})
        rows = [
            [case, *(result.get(name) or "" for name in columns), _verdict(result)] for case, result in results.items()
        ]
        print_table(rows, ["case", *columns.values(), "against the CPU"])
        if not pytorch:
            print(f"{options.reference} has no PyTorch with a GPU; --reference names another Python.")
    return int(any("failure" in result for result in results.values()))


def _system() -> dict[str, str]:
    """What a bug report needs, besides the results."""
    from torchless.engine.backends import discovery

    gpu = discovery.gpus()[0]
    report = gpu.report()
    return {
        "card": f"{report.multi_processor_count or 'unknown'} multiprocessors, {report.total_memory / 2**30:.1f} GiB",
        "driver": report.driver or "unknown",
        "kernels": gpu.identity,
        "host": f"{platform.platform()}, Python {platform.python_version()}",
        "versions": ", ".join(f"{name} {metadata.version(name)}" for name in ("torchless", "tinygrad")),
    }


def _verdict(result: dict[str, Any]) -> str:
    if "failure" in result:
        return f"FAILED: {result['failure']}"
    return f"skipped: {result['skipped']}" if "skipped" in result else f"agrees within {result['error']:.1e}"


def _ask(python: str, hook: str, *arguments: str) -> dict[str, Any]:
    """Each question has a process of its own, since a fault on a GPU ruins all that follows it."""
    cases = find_spec("torchless.porting.gpu_cases")
    assert cases is not None and cases.origin is not None
    environment = os.environ | {"TORCHLESS": hook, "HF_HUB_OFFLINE": "1"}
    run = subprocess.run(
        [python, "-c", _RUN_FILE, cases.origin, *arguments], env=environment, capture_output=True, text=True
    )
    if run.returncode:
        sys.stderr.write(run.stderr if hook == "1" and arguments[0] == "check" else "")
        return {"failure": (run.stderr.strip() or f"exit code {run.returncode}").splitlines()[-1]}
    sys.stderr.write(run.stderr if hook == "1" else "")
    return dict(json.loads(run.stdout.splitlines()[-1]))
