"""Runs a program several times under torch.compile, with new inputs each time, so that the later calls are replays."""

import ast
import itertools
import re
import textwrap
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from execution import MAKERS, Value, execute, fresh_names, results
from number_programs import LOOKS
from training_programs import FIRST_REPLAY, STEPS

ROUNDS = 7
_FIRST_REPLAY = 3  # after a plain call, a trace and a recording
_NEEDS_PYTHON = re.compile(r"\.(item|numpy|data_ptr|unique|nonzero|backward|grad)\(| > 0]|\[[^]]*whole\([^)]*boolean")


class Rounds(NamedTuple):
    runs: list[dict[str, Value] | str]
    calls: int  # of compiled functions, from the first round that can replay
    replays: int


class _Hoisting(ast.NodeTransformer):
    """Turns each expression that makes an input into `wrap(its number, the expression)`."""

    def __init__(self, wrap: Callable[[int, str], str]) -> None:
        self._wrap, self._numbers = wrap, itertools.count()

    def visit_Call(self, node: ast.Call) -> ast.AST:
        maker = node.func.value if getattr(node.func, "attr", "") == "requires_grad_" else node  # type: ignore[attr-defined]
        if isinstance(maker, ast.Call) and getattr(maker.func, "id", "") in MAKERS:
            return ast.parse(self._wrap(next(self._numbers), ast.unparse(node)), mode="eval").body
        return self.generic_visit(node)

    def lines(self, lines: list[str]) -> list[str]:
        return [ast.unparse(self.visit(ast.parse(line))) for line in lines]


def _inputs(lines: list[str], round_: int) -> dict[int, Any]:
    """An input's shape may come from a variable, so an eager run finds them, and makes each a second time."""
    names = fresh_names(round_) | {"inputs": (inputs := {})}
    exec("\n".join(_Hoisting("(inputs.setdefault({0}, {1}), {1})[1]".format).lines(lines)), names)
    return inputs


def _function(lines: list[str], earlier: Iterable[str]) -> Callable[..., dict[str, Any]]:
    """Takes the `earlier` variables by name, and returns all that there are at its end."""
    body = textwrap.indent("\n".join([*lines, "return {**locals()}"]), "    ")
    exec(f"def stretch({', '.join(earlier)}):\n{body}", scope := fresh_names())
    return scope["stretch"]


def execute_loop(lines: list[str]) -> Rounds:
    """For a program that has its own loop and says what is to be compiled."""
    import torch
    from torchless.capture import reports

    before = reports.replays["step"] + reports.replays["model"]
    run, calls = execute(lines, compiled=torch.compile), (STEPS - FIRST_REPLAY) * (LOOKS not in "".join(lines))
    return Rounds([run], calls, min(reports.replays["step"] + reports.replays["model"] - before, calls))


def execute_rounds(lines: list[str]) -> Rounds:
    """Lines that read values or run backward stay outside the compiled functions, which they would stop."""
    import torch
    from torchless.capture import reports

    pairs = zip(lines, _Hoisting(lambda number, _: f"input{number}").lines(lines))
    grouped = itertools.groupby(pairs, lambda pair: bool(_NEEDS_PYTHON.search(pair[0])))
    stretches = [(is_eager, [line for _, line in group]) for is_eager, group in grouped]
    functions: dict[int, Callable[..., dict[str, Any]]] = {}
    runs, calls, replays = [], 0, 0
    for round_ in range(ROUNDS):
        try:
            names = {f"input{number}": value for number, value in _inputs(lines, round_).items()}
            for at, (is_eager, stretch) in enumerate(stretches):
                if at not in functions:
                    function = _function(stretch, names)
                    functions[at] = function if is_eager else torch.compile(function, mode="reduce-overhead")
                before = reports.replays["stretch"]
                names = functions[at](**names)
                calls += round_ >= _FIRST_REPLAY and not is_eager
                replays += reports.replays["stretch"] - before
            runs.append(results(names))
        except Exception as error:
            runs.append(f"round {round_}: {type(error).__name__}: {str(error)[:200]}")
    return Rounds(runs, calls, replays)
