"""Times each family of ops beside PyTorch, forward and backward, at a usual size and at ten times that.

    python benchmarks/op_families.py --reference TORCH_PYTHON [NAME ...]

Scratch is how far a call raises the resident set, less its results. The exit status is 1 if any case takes over twice
PyTorch's time or scratch. Linux only.
"""

import argparse
import ctypes
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

SCALES = (1, 10)
MOST = 2
SLACK_MIB = 4  # of scratch, which allocators and threads' stacks blur
PAUSE = 0.03  # lets the other side's spinning threads go to sleep


def _resident_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _scratch_mib(call: Callable[[], list[Any]]) -> float:
    if "torchless" in sys.modules:
        from torchless.engine.backends.cpu.cpu_device import host

        host.memory.trim()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident_mib("VmRSS")
    results = call()
    return max(_resident_mib("VmHWM") - before - sum(result.nbytes for result in results) / 2**20, 0)


def _measure(name: str, scale: int, backward: bool) -> tuple[float, float] | None:
    """The best time in milliseconds, and the scratch. None if there is no gradient."""
    from op_cases import CASES

    import torch

    function, *inputs = CASES[name](scale)
    learned = [each.requires_grad_() for each in inputs if backward and each.is_floating_point()]
    result = function(*inputs)
    if backward and not result.requires_grad:
        return None
    incoming = torch.randn_like(result) if backward else None

    def call() -> list[Any]:
        results = [function(*inputs)]
        results += torch.autograd.grad(results, learned, incoming) if backward else []
        for each in results:
            each.detach()[(0,) * each.ndim].item()  # nothing stays deferred
        return results

    times: list[float] = []
    while len(times) < 4 or sum(times[1:]) < 0.15:
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return min(times) * 1000, _scratch_mib(call)


def serve() -> None:
    from op_cases import CASES

    print(json.dumps(list(CASES)), flush=True)
    for line in sys.stdin:
        print(json.dumps(_measure(*json.loads(line))), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="by default, every case")
    parser.add_argument("--reference", required=True, help="a Python with PyTorch")
    args = parser.parse_args()
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    sides: list[Any] = [
        subprocess.Popen([python, __file__, "--serve"], env=os.environ | {"TORCHLESS": switch}, **pipes)
        for python, switch in ((sys.executable, "1"), (args.reference, "0"))
    ]
    known, _ = (json.loads(side.stdout.readline()) for side in sides)
    if unknown := set(args.names) - set(known):
        parser.error(f"no case is named {', '.join(sorted(unknown))}")

    def ask(side: Any, *case: Any) -> Any:
        time.sleep(PAUSE)
        print(json.dumps(case), file=side.stdin, flush=True)
        return json.loads(side.stdout.readline())

    print("Time over PyTorch's (its milliseconds), and scratch in MiB beside PyTorch's. A star marks what is over.\n")
    print("| Case | Forward | At ten times | With backward | At ten times |\n|---|--:|--:|--:|--:|")
    over = 0
    for name in args.names or known:
        cells = []
        for backward, scale in ((backward, scale) for backward in (False, True) for scale in SCALES):
            ours, theirs = (ask(side, name, scale, backward) for side in sides)
            if ours is None or theirs is None:
                cells.append("")
                continue
            slow, large = ours[0] > MOST * theirs[0], ours[1] > MOST * theirs[1] + SLACK_MIB
            over += slow or large
            cells.append(
                f"{ours[0] / theirs[0]:.2f}{'*' * slow} ({theirs[0]:.3g}), {ours[1]:.0f}{'*' * large}/{theirs[1]:.0f}"
            )
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print(f"\n{over} over")
    return bool(over)


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["--serve"] else sys.exit(main())
