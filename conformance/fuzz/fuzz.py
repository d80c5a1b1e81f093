"""Runs seeded random programs on torchless and on real PyTorch, at sizes where torchless fuses and tiles.

Program N depends only on N and its family, so `--seed N --count 1` repeats it. A program that differs is shortened and
saved as a script, and the exit status is then 1. So it is with `--compile` if too few calls were replayed.
"""

import argparse
import os
import pickle
import random
import select
import subprocess
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import layer_programs
import number_programs
import training_programs
import view_programs
from execution import PRELUDE, execute
from judging import Mismatch, first_mismatch
from replaying import ROUNDS, execute_loop, execute_rounds

_MAKERS = (
    view_programs.views,
    layer_programs.conv,
    layer_programs.attention,
    layer_programs.matmul,
    layer_programs.layers,
    training_programs.training,
    number_programs.numbers,
)
FAMILIES = {maker.__name__: maker for maker in _MAKERS}
_LOOPS = ("training", "numbers")
_PATIENCE, _SHORTENING_TIME = 300, 15  # seconds
_LEAST_REPLAYED = 0.8  # of the calls that could be
_REFUSED = Mismatch("refused", "PyTorch refuses it")


def make(family: str, seed: int) -> list[str]:
    return FAMILIES[family](random.Random(seed))


def serve() -> None:
    warnings.simplefilter("ignore")
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):
        function, arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(function(*arguments), answers)
        answers.flush()


class Worker:
    """Another Python, which is started again after a program kills or hangs it."""

    def __init__(self, python: str, **environment: str) -> None:
        self._command, self._environment = [python, __file__, "--serve"], os.environ | environment
        self._process: Any = None

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        pipe = subprocess.PIPE
        self._process = self._process or subprocess.Popen(self._command, stdin=pipe, stdout=pipe, env=self._environment)
        try:
            pickle.dump((function, arguments), self._process.stdin)
            self._process.stdin.flush()
            if select.select([self._process.stdout], [], [], _PATIENCE)[0]:
                return pickle.load(self._process.stdout)
            problem = f"process: no answer in {_PATIENCE} s"
        except (EOFError, BrokenPipeError):
            problem = f"process: died with status {self._process.wait()}"
        self.close()
        return problem

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
        self._process = None


def shortened(lines: list[str], found: Mismatch, judge: Callable[[list[str]], Any]) -> tuple[list[str], Mismatch]:
    deadline, count = time.monotonic() + _SHORTENING_TIME, max(len(lines) // 4, 1)
    while count:
        for end in range(len(lines), 0, -count):
            fewer = lines[: max(end - count, 0)] + lines[end:]
            if time.monotonic() < deadline and (again := judge(fewer)) and again.kind == found.kind:
                lines, found = fewer, again
        count //= 2
    return lines, found


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", help="a Python that has real PyTorch")
    parser.add_argument("--seed", type=int, default=0, help="of the first program")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--family", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--device", default="none", help="a value of TORCHLESS_DEVICE, to run on `cuda`")
    parser.add_argument("--compile", action="store_true", help=f"call each program {ROUNDS} times under torch.compile")
    parser.add_argument("--out", type=Path, default=Path("found"), help="the folder for programs that differ")
    return parser.parse_args()


def main() -> int:
    options, tally, counts = parse(), Counter[str](), Counter[str]()
    reference = Worker(options.reference, TORCHLESS="0", TORCHLESS_DEVICE="none", OMP_NUM_THREADS="1")
    product = Worker(sys.executable, TORCHLESS="1", TORCHLESS_DEVICE=options.device)

    def compare(lines: list[str], ours: Any, round_: int) -> Mismatch | None:
        if isinstance(theirs := reference.call(execute, lines, False, round_), str):
            return None if round_ else _REFUSED
        exact = theirs if family == "views" else reference.call(execute, lines, True, round_)
        # A convolution's strides depend on the library that PyTorch picks.
        with_strides = options.device == "none" and family != "conv"
        return first_mismatch(ours, theirs, theirs if isinstance(exact, str) else exact, "\n".join(lines), with_strides)

    def judge(lines: list[str]) -> Mismatch | None:
        if not options.compile:
            return compare(lines, product.call(execute, lines), 0)
        if isinstance(rounds := product.call(execute_loop if family in _LOOPS else execute_rounds, lines), str):
            return compare(lines, rounds, 0)
        counts.update(calls=rounds.calls, replays=rounds.replays)
        for round_, ours in enumerate(rounds.runs):
            if found := compare(lines, ours, round_):
                return found if found is _REFUSED else found._replace(words=f"compiled, round {round_}: {found.words}")
        return None

    for seed in range(options.seed, options.seed + options.count):
        family = options.family[seed % len(options.family)]
        if isinstance(lines := reference.call(make, family, seed), str):
            sys.exit(f"The reference could not make program {seed}: {lines}")
        found = judge(lines)
        tally["agree" if found is None else "refused by PyTorch" if found is _REFUSED else "differ"] += 1
        if found is not None and found is not _REFUSED:
            lines, found = shortened(lines, found, judge) if family == "views" else (lines, found)
            options.out.mkdir(parents=True, exist_ok=True)
            (path := options.out / f"{family}_{seed}.py").write_text(
                "\n".join([f"# {found.words}", PRELUDE, *lines, ""])
            )
            print(f"{path}: {found.words}", flush=True)
    reference.close()
    product.close()
    print(", ".join(f"{count} {verdict}" for verdict, count in tally.items()))
    if options.compile:
        print(f"{counts['replays']} of {counts['calls']} later calls were replayed, and {_LEAST_REPLAYED:.0%} must be")
    return int(tally["differ"] > 0 or not tally["agree"] or counts["replays"] < _LEAST_REPLAYED * counts["calls"])


if __name__ == "__main__":
    sys.exit(serve() if sys.argv[1:] == ["--serve"] else main())
