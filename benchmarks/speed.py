"""Time workloads under PyTorch and under torchless in one run, and check that their results agree.

    python speed.py --reference TORCH_PYTHON --candidate PYTHON [NAME[=LIMIT] ...]

Every figure is torchless over PyTorch, so below 1 is ahead. NAME=LIMIT fails above that ratio of --metric.
  steady  median ratio over the later steps; the two processes take turns, so machine noise hits both
  start   process start to the first result (with --cold, on an empty kernel cache)
  memory  peak resident set
PyTorch runs eagerly (torch.compile is switched off there) unless --inductor is given.
"""

import argparse
import json
import os
import resource
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

PAUSE = 0.3  # lets the other side's spinning worker threads go to sleep


def serve(workloads: str, name: str, device: str) -> None:
    """Child process: run step `i` for each line `i` on standard input."""
    replies, sys.stdout = sys.stdout, sys.stderr
    import torch

    torch.manual_seed(0)
    step = runpy.run_path(workloads)[name](device)
    for line in sys.stdin:
        began = time.perf_counter()
        result = step(int(line))
        reply = {
            "seconds": time.perf_counter() - began,
            "result": result.ravel()[:: max(1, result.size // 4096)].tolist(),
            "rss": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
            "pytorch": "libtorch" in Path("/proc/self/maps").read_text(),
        }
        print(json.dumps(reply), file=replies, flush=True)


class Side:
    """One interpreter running one workload."""

    def __init__(self, python: str, env: dict[str, str], name: str, args: argparse.Namespace) -> None:
        began = time.perf_counter()
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115 (open for as long as the process runs)
        self.process = subprocess.Popen(
            [python, "-B", __file__, "--serve", args.workloads, name, args.device],
            env={**os.environ, "TORCHLESS": "0", **env},
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self.log, text=True,
        )  # fmt: skip
        self.replies: list[dict] = []
        self.step(0)
        self.start = time.perf_counter() - began - PAUSE

    def step(self, i: int) -> None:
        assert self.process.stdin and self.process.stdout
        print(i, file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            self.log.seek(0)
            raise RuntimeError((self.log.read().strip() or "the process died").splitlines()[-1][:200])
        self.replies.append(json.loads(line))
        time.sleep(PAUSE)

    def figures(self) -> dict[str, float]:
        steady = statistics.median(reply["seconds"] for reply in self.replies[2:])
        return {"steady": steady, "start": self.start, "memory": self.replies[-1]["rss"] / 1024}


def measure(name: str, args: argparse.Namespace) -> tuple[dict[str, float], dict[str, float]]:
    """Return the ratios, and PyTorch's own figures."""
    with tempfile.TemporaryDirectory() as empty:
        cold = {"TORCHLESS_CACHE": f"{empty}/plans", "CACHEDB": f"{empty}/tinygrad.db"} if args.cold else {}
        theirs = Side(args.reference, {} if args.inductor else {"TORCHDYNAMO_DISABLE": "1"}, name, args)
        ours = Side(
            args.candidate, {"TORCHLESS": "1", "TORCHDYNAMO_DISABLE": str(int(args.self_test)), **cold}, name, args
        )
        for i in range(1, args.steps + 2):
            theirs.step(i)
            ours.step(i)
        for side in (theirs, ours):
            side.process.communicate()
    if ours.replies[-1]["pytorch"] and not args.self_test:
        raise RuntimeError("the candidate loaded PyTorch")
    for expected, got in zip(theirs.replies, ours.replies, strict=True):
        a, b = np.array(expected["result"]), np.array(got["result"])
        error = np.linalg.norm(a - b) / np.linalg.norm(a) if a.shape == b.shape else np.inf
        if not error <= (5e-2 if name.endswith("16") else 2e-3):
            raise RuntimeError(f"results differ, relative error {error:.2g}")
    ratios = {metric: figure / theirs.figures()[metric] for metric, figure in ours.figures().items()}
    pairs = zip(ours.replies[2:], theirs.replies[2:], strict=True)
    ratios["steady"] = statistics.median(mine["seconds"] / other["seconds"] for mine, other in pairs)
    return ratios, theirs.figures()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+", metavar="NAME[=LIMIT]", help="functions in the workloads file")
    parser.add_argument("--reference", required=True, help="a Python with PyTorch")
    parser.add_argument("--candidate", default=sys.executable, help="a Python with torchless")
    parser.add_argument("--workloads", default=str(Path(__file__).with_name("workloads.py")))
    parser.add_argument("--device", default="cpu", help="used on both sides")
    parser.add_argument("--metric", choices=["steady", "start", "memory"], default="steady")
    parser.add_argument("--steps", type=int, default=7, help="timed steps, after two untimed ones")
    parser.add_argument("--cold", action="store_true")
    parser.add_argument("--inductor", action="store_true")
    parser.add_argument("--self-test", action="store_true", help="allow PyTorch as the candidate, to see the noise")
    args = parser.parse_args()

    summary, failed = [], False
    for name, _, limit in (item.partition("=") for item in args.names):
        try:
            ratios, theirs = measure(name, args)
        except (RuntimeError, BrokenPipeError) as error:
            print(f"{name:18} FAIL {error}", flush=True)
            summary.append(f"{name} FAIL")
            failed = True
            continue
        units = {"steady": "s", "start": "s", "memory": "MiB"}
        cells = (f"{k} {ratios[k]:.2f}x of {theirs[k]:.4g} {units[k]}" for k in units)
        print(f"{name:18}", "  ".join(cells), flush=True)
        ratio = ratios[args.metric]
        summary.append(f"{name} {ratio:.2f}" + (f"/{limit}" if limit else ""))
        failed |= bool(limit) and ratio > float(limit)
    print(f"{args.metric}:", ", ".join(summary))
    return int(failed)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        serve(*sys.argv[2:])
    else:
        sys.exit(main())
