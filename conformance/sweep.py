"""Imports every pipeline and modeling module of diffusers and transformers, and runs tiny models of every kind.

    PYTORCH_PYTHON conformance/sweep.py record FOLDER
    TORCHLESS=1 python conformance/sweep.py compare FOLDER >docs/libraries.md

What works under PyTorch is what counts. Patterns such as 'transformers/llama*' after FOLDER select cases.
"""

import argparse
import contextlib
import fnmatch
import importlib
import math
import sys
import warnings
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import diffusers_models
import numpy as np
import transformers
import transformers_models

import torch

IS_TORCHLESS = "torchless" in torch.__version__
MOST_WEIGHTS = 12_000_000
TOLERANCE = 1e-3  # of an output's largest value
TITLES = {
    "pipelines": "Imports of diffusers' pipeline classes",
    "modules": "Imports of transformers' modeling modules",
    "diffusers": "diffusers' model classes",
    "transformers": "transformers' model types",
}
INTRODUCTION = f"""# Models of diffusers {diffusers.__version__} and transformers {transformers.__version__}

`make sweep` writes this page, on the CPU. Each model is built from a seed and a shrunken configuration, and runs one
forward pass in float32. Its error is the largest difference from PyTorch's outputs, as a share of the output's largest
value, and it works here if that is at most {TOLERANCE}.

PyTorch alone decides what counts: a model must run there, and its outputs must stay within the same bound when the last
bit of its weights changes. Rounding decides the outputs of a model that fails that, such as a full-depth `dory`.

[Ecosystem](ecosystem.md) covers pipelines, loading and other packages."""
Case = list[Callable[[], list[np.ndarray]]]
"""Ways to run one model or import. The first that works under PyTorch is the one compared."""


def arrays_in(output: Any) -> list[np.ndarray]:
    if isinstance(output, torch.Tensor):
        return [output.cpu().double().numpy()]
    items = output.values() if isinstance(output, Mapping) else output if isinstance(output, list | tuple) else ()
    return [array for item in items for array in arrays_in(item)]


def distance(outputs: list[np.ndarray], expected: list[np.ndarray]) -> float:
    """The largest difference, as a share of its output's largest value."""
    if [output.shape for output in outputs] != [output.shape for output in expected]:
        return math.inf
    shares = [
        abs(ours - theirs).max(initial=0) / abs(theirs).max(initial=1e-6) for ours, theirs in zip(outputs, expected)
    ]
    return float(np.max(shares, initial=0))


def forward(build: Callable[[], Any], inputs_for: Callable[[Any], dict[str, Any]]) -> list[np.ndarray]:
    with torch.device("meta"):
        if sum(weight.numel() for weight in build().parameters()) > MOST_WEIGHTS:
            raise ValueError("the configuration did not shrink")
    torch.manual_seed(0)
    model = build().eval()
    with torch.no_grad():
        # Small or zero initial weights would hide errors in what comes before them.
        for name, weight in model.named_parameters():
            spread = 0.5 / np.sqrt(np.prod(weight.shape[1:])) if weight.ndim > 1 else 0.1
            values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(weight.shape, np.float32)
            weight.add_(torch.as_tensor(values * np.float32(spread)).to(weight.dtype))
        state = torch.get_rng_state()
        outputs = arrays_in(model(**inputs_for(model)))
        if not IS_TORCHLESS:
            for weight in model.parameters():
                weight.copy_(weight * (1 + 2**-23))
            torch.set_rng_state(state)
            if distance(arrays_in(model(**inputs_for(model))), outputs) > TOLERANCE:
                raise ValueError("it is chaotic: the last bit of its weights changes its outputs")
    if not outputs:
        raise ValueError("it returns no tensor")
    return outputs


def import_module(name: str) -> list[np.ndarray]:
    importlib.import_module(name)
    return []


def import_pipeline(name: str) -> list[np.ndarray]:
    if "dummy" in getattr(diffusers, name).__module__:
        raise ImportError("it needs a package that is not installed")
    return []


def run_diffusers(name: str, config: dict[str, Any], inputs: dict[str, Any]) -> list[np.ndarray]:
    return forward(lambda: getattr(diffusers, name)(**config), lambda model: inputs)


def run_transformers(name: str, limits: dict[str, int]) -> list[np.ndarray]:
    return forward(lambda: transformers_models.build(name, limits), transformers_models.inputs_for)


def all_cases() -> dict[str, Case]:
    cases: dict[str, Case] = {}
    for name, (config, inputs) in sorted(diffusers_models.cases().items()):
        cases[f"diffusers/{name}"] = [partial(run_diffusers, name, config, inputs)]
    for name in transformers_models.model_types():
        cases[f"transformers/{name}"] = [partial(run_transformers, name, each) for each in transformers_models.VARIANTS]
    for name in dir(diffusers):
        if name.endswith("Pipeline"):
            cases[f"pipelines/{name}"] = [partial(import_pipeline, name)]
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        cases[f"modules/{path.stem}"] = [partial(import_module, f"transformers.models.{path.parent.name}.{path.stem}")]
    return cases


def summary(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:160]


def record(case: Case, path: Path) -> str:
    """Why the case is left out, if it is."""
    path.unlink(missing_ok=True)
    for variant, run in enumerate(case):
        try:
            outputs = run()
            if not all(np.isfinite(output).all() for output in outputs):
                raise ValueError("its outputs are not finite")
        except Exception as error:
            reason = summary(error)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            np.savez(path, *outputs, variant=variant)
            return ""
    return reason


def compare(case: Case, path: Path) -> float | str:
    """The distance from PyTorch's outputs, or why there are none to compare."""
    expected = dict(np.load(path))
    try:
        outputs = case[int(expected.pop("variant"))]()
    except Exception as error:
        return summary(error)
    return distance(outputs, list(expected.values()))


def passes(result: float | str) -> bool:
    return isinstance(result, float) and result <= TOLERANCE


def verdict(result: float | str) -> str:
    return result if isinstance(result, str) else f"{result:.0e}" if passes(result) else f"**wrong** by {result:.0e}"


def print_table(heading: list[str], cells: list[str]) -> None:
    width = len(heading)
    rows = [heading, ["---"] * width, *(cells[at : at + width] for at in range(0, len(cells), width))]
    print("", *(f"| {' | '.join(row + [''] * (width - len(row)))} |" for row in rows), sep="\n")


def report(results: dict[str, float | str]) -> None:
    groups: dict[str, dict[str, float | str]] = {group: {} for group in TITLES}
    for name, result in results.items():
        group, _, member = name.partition("/")
        groups[group][member] = result
    print(INTRODUCTION)
    totals = []
    for group, own in groups.items():
        passed, raised = sum(map(passes, own.values())), sum(isinstance(result, str) for result in own.values())
        totals += [TITLES[group], *map(str, (len(own), passed, raised, len(own) - passed - raised))]
    print_table(["Checked", "Work under PyTorch", "Work here", "Raise an error", "Silently wrong"], totals)
    for group, own in groups.items():
        is_model = group in ("diffusers", "transformers")
        shown = {name: result for name, result in own.items() if is_model or not passes(result)}
        if shown:
            print(f"\n## {TITLES[group]}")
            print_table(["Name", "Error"] * 3, [cell for name in shown for cell in (name, verdict(shown[name]))])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("patterns", nargs="*", default=["*"])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    results = {}
    with contextlib.redirect_stdout(sys.stderr):
        for name, case in all_cases().items():
            path = arguments.folder / f"{name}.npz"
            if not any(fnmatch.fnmatch(name, pattern) for pattern in arguments.patterns):
                continue
            if arguments.action == "record":
                print(name, record(case, path) or "recorded")
            elif path.exists():
                results[name] = compare(case, path)
                print(name, verdict(results[name]))
    if results:
        report(results)
    return int(not all(map(passes, results.values())))


if __name__ == "__main__":
    sys.exit(main())
