"""Replay a recording against whatever `import torch` gives, and grade each op."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import json
import multiprocessing
import pickle
import queue
import sys
import warnings
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from cases import MODES, Case, difference, prepare, run

GRADES = ("ok", "missing", "crash", "WRONG")  # best to worst; an op gets its worst sample's


def grade(torch: Any, case: Case, device: str) -> tuple[str, str]:
    try:
        if case.raises is None:
            problem = difference(torch, case.expected, run(torch, case, device))
            return ("WRONG", problem) if problem else ("ok", "")
        call, _ = prepare(torch, case, device)
        try:
            call()
        except case.raises as error:
            if isinstance(error, NotImplementedError) and case.raises is not NotImplementedError:
                raise  # a subclass of RuntimeError, but a refusal rather than the check under test
            return "ok", ""
        return "WRONG", f"returned instead of raising {case.raises.__name__}"
    except Exception as error:
        wanted = f" (expected {case.raises.__name__})" if case.raises else ""
        summary = f"{type(error).__name__}: {' '.join(str(error).split())[:160]}{wanted}"
        return "missing" if isinstance(error, NotImplementedError) else "crash", summary


def serve(pipe: Connection, device: str, watched: bool) -> None:
    warnings.simplefilter("ignore")
    torch = importlib.import_module("torch")
    pipe.send("ready")
    mode = importlib.import_module("torch.utils._python_dispatch").BaseTorchDispatchMode()
    with contextlib.suppress(EOFError), mode if watched else contextlib.nullcontext():
        while True:
            pipe.send(grade(torch, pipe.recv(), device))


class Worker:
    """A child process that runs cases, and is replaced when one kills or hangs it."""

    def __init__(self, device: str, timeout: float, watched: bool) -> None:
        self.device, self.timeout, self.watched = device, timeout, watched
        self.process: Any = None

    def start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=serve, args=(far_end, self.device, self.watched))
        self.process.start()
        far_end.close()
        try:
            self.receive(max(self.timeout, 120))
        except (EOFError, OSError) as error:
            self.stop()
            raise ImportError("`import torch` failed or hung in this Python") from error

    def receive(self, timeout: float) -> Any:
        if not self.pipe.poll(timeout):
            raise TimeoutError
        return self.pipe.recv()

    def stop(self) -> int | None:
        process, self.process = self.process, None
        if process is None:
            return None
        self.pipe.close()
        process.join(2)
        process.kill()
        process.join()
        return process.exitcode

    def check(self, cases: list[Case]) -> tuple[str, str]:
        if self.process is None:
            self.start()
        worst = ("ok", "")
        for case in cases:
            try:
                self.pipe.send(case)
                status, detail = self.receive(self.timeout)
            except (EOFError, OSError) as error:
                code = self.stop()
                status, detail = "crash", "timed out" if isinstance(error, TimeoutError) else f"process died ({code})"
            if GRADES.index(status) > GRADES.index(worst[0]):
                worst = (status, f"{case}: {detail}")
            if status == "WRONG" or self.process is None:
                break
        return worst


def tally(counts: Counter[str]) -> str:
    return ", ".join(f"{status} {counts[status]}" for status in GRADES) + f" of {counts.total()}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dir", type=Path)
    parser.add_argument("patterns", nargs="*", metavar="PATTERN", help="glob on NAME or CATEGORY/NAME")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--modes", default="forward", help=f"some of {','.join(MODES)}")
    parser.add_argument("--watched", action="store_true", help="under a TorchDispatchMode that hands every op on")
    parser.add_argument("--only-used", action="store_true", help="only ops the Hugging Face libraries name")
    parser.add_argument("--skip", action="append", default=[], metavar="PATTERN", help="leave out a known false alarm")
    parser.add_argument("--min", type=int, default=0, help="fail if fewer ops are ok")
    parser.add_argument("--strict", action="store_true", help="fail unless every op is ok")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=60, help="seconds allowed per sample")
    options = parser.parse_intermixed_args()
    if not (options.dir / "index.json").is_file():
        parser.error(f"{options.dir} holds no complete recording; run record.py first")
    modes = set(options.modes.split(","))
    names = [
        name
        for name, entry in json.loads((options.dir / "index.json").read_text()).items()
        if modes & set(entry["cases"])
        and (entry["used"] or not options.only_used)
        and any(fnmatchcase(name, p) or fnmatchcase(name, f"*/{p}") for p in options.patterns or ["*"])
        and not any(fnmatchcase(name, f"*/{p}") for p in options.skip)
    ]
    if not names or options.jobs < 1:
        parser.error("no recorded op matches" if not names else "--jobs must be positive")
    idle: queue.Queue[Worker] = queue.Queue()
    for _ in range(options.jobs):
        idle.put(Worker(options.device, options.timeout, options.watched))

    def check(name: str) -> tuple[str, str]:
        cases = pickle.loads((options.dir / f"{name}.pickle").read_bytes())
        worker = idle.get()
        try:
            return worker.check([case for case in cases if case.mode in modes])
        finally:
            idle.put(worker)

    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    pool = ThreadPoolExecutor(options.jobs)
    try:
        for name, (status, detail) in zip(names, pool.map(check, names), strict=True):
            counts[name.partition("/")[0]][status] += 1
            if status != "ok":
                print(f"{status:7} {name}  {detail}", flush=True)
    except ImportError as error:
        parser.exit(2, f"{error}\n")
    finally:
        pool.shutdown(cancel_futures=True)
        while not idle.empty():
            idle.get().stop()
    for category, count in counts.items():
        print(f"[{category}] {tally(count)}")
    total: Counter[str] = sum(counts.values(), Counter())
    print(tally(total))
    return int(total["WRONG"] > 0 or total["ok"] < (total.total() if options.strict else options.min))


if __name__ == "__main__":
    sys.exit(main())
