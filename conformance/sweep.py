"""Imports every pipeline and modeling module of diffusers and transformers, and runs tiny models of every kind.

    PYTORCH_PYTHON conformance/sweep.py record FOLDER
    TORCHLESS=1 python conformance/sweep.py compare FOLDER >docs/libraries.md

What works under PyTorch is what counts. Patterns such as 'transformers/llama*' after FOLDER select cases.
"""

import argparse
import contextlib
import fnmatch
import functools
import importlib
import sys
import textwrap
import warnings
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import diffusers
import diffusers_models
import numpy as np
import transformers
import transformers_models

import torch

MOST_WEIGHTS = 6_000_000
TOLERANCE = 1e-3  # of an output's largest value
Case = Callable[[], list[np.ndarray]]


def arrays_in(output: Any) -> list[np.ndarray]:
    if isinstance(output, torch.Tensor):
        return [output.cpu().double().numpy()]
    items = output.values() if isinstance(output, Mapping) else output if isinstance(output, list | tuple) else ()
    return [array for item in items for array in arrays_in(item)]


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
            values = np.random.default_rng(zlib.crc32(name.encode())).normal(0, spread, weight.shape)
            weight.add_(torch.from_numpy(values).to(weight.dtype))
        outputs = arrays_in(model(**inputs_for(model)))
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


def all_cases() -> dict[str, Case]:
    def diffusers_case(name: str, config: dict[str, Any], inputs: dict[str, Any]) -> Case:
        return lambda: forward(lambda: getattr(diffusers, name)(**config), lambda model: inputs)

    def transformers_case(name: str) -> Case:
        return lambda: forward(lambda: transformers_models.build(name), transformers_models.inputs_for)

    cases = {f"diffusers/{name}": diffusers_case(name, *case) for name, case in diffusers_models.cases().items()}
    cases |= {f"transformers/{name}": transformers_case(name) for name in transformers_models.model_types()}
    for name in dir(diffusers):
        if name.endswith("Pipeline"):
            cases[f"pipelines/{name}"] = functools.partial(import_pipeline, name)
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        module = f"transformers.models.{path.parent.name}.{path.stem}"
        cases[f"modules/{path.stem}"] = functools.partial(import_module, module)
    return cases


def record(name: str, case: Case, path: Path) -> None:
    try:
        outputs = case()
    except Exception as error:
        print(f"{name} is left out: {type(error).__name__}: {error}"[:200], file=sys.stderr)
        return
    if all(np.isfinite(output).all() for output in outputs):
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, *outputs)


def compare(case: Case, path: Path) -> str:
    """What went wrong, if anything did."""
    try:
        outputs = case()
    except Exception as error:
        return f"{type(error).__name__}: {error}".splitlines()[0][:160]
    expected = list(np.load(path).values())
    if [output.shape for output in outputs] != [output.shape for output in expected]:
        return "WRONG shapes"
    errors = [abs(ours - theirs).max(initial=0) / abs(theirs).max(initial=1e-6) for ours, theirs in zip(outputs, expected)]
    return "" if all(error <= TOLERANCE for error in errors) else f"WRONG by {np.max(errors):.1e} of the largest value"


def report(faults: dict[str, str]) -> None:
    titles = {
        "pipelines": "diffusers pipeline classes import",
        "modules": "transformers modeling modules import",
        "diffusers": "diffusers model classes match",
        "transformers": "transformers model types match",
    }
    print(f"# Models of diffusers {diffusers.__version__} and transformers {transformers.__version__}\n")
    print("Written by `conformance/sweep.py`, on the CPU. It counts only what works under PyTorch. A model is built from a")
    print(f"tiny configuration and a seed, and matches if one forward pass is within {TOLERANCE} of each output's largest value.")
    for group, title in titles.items():
        own = {name.partition("/")[2]: fault for name, fault in faults.items() if name.startswith(f"{group}/")}
        passed = [name for name, fault in own.items() if not fault]
        print(f"\n## {len(passed)} of {len(own)} {title}")
        if passed and title.endswith("match"):
            print("\n" + textwrap.fill(", ".join(passed), 120, break_on_hyphens=False))
        if len(passed) < len(own):
            print("\n| Fails | Why |\n|---|---|", *(f"| {name} | {why} |" for name, why in own.items() if why), sep="\n")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("patterns", nargs="*", default=["*"])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    faults = {}
    for name, case in all_cases().items():
        path = arguments.folder / f"{name}.npz"
        if not any(fnmatch.fnmatch(name, pattern) for pattern in arguments.patterns):
            continue
        if arguments.action == "record":
            record(name, case, path)
        elif path.exists():
            with contextlib.redirect_stdout(sys.stderr):
                faults[name] = compare(case, path)
                print(name, faults[name] or "ok")
    if faults:
        report(faults)
    return int(any(faults.values()))


if __name__ == "__main__":
    sys.exit(main())
