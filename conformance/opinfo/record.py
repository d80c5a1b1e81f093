"""Record what real PyTorch does on samples from its own operator and module databases."""

from __future__ import annotations

import argparse
import copy
import importlib.util
import json
import pickle
import random
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from cases import DIFFERENTIATING, MODES, RNG_SEED, Array, Case, Named, difference, leaves, prepare, read, run

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db

LIBRARIES = ("accelerate", "diffusers", "transformers", "peft")
MAX_ELEMENTS = 100_000
# The last three are test wrappers whose samples are not arguments of the public function.
LEFT_OUT = re.compile(r"^_(?!_)|^torch\.|sparse|jiterator|_backward|^slice$|_lowrank|grad_oriented|pinv.singular")
# These samples list the first two arguments in the opposite order to the public signature.
SWAPPED = re.compile(r"where|einsum|.*polygamma.*|nn.functional.embedding(_bag)?|normal.number_mean")
IN_PLACE = {"cauchy", "exponential", "geometric", "log_normal", "uniform", "normal.in_place", "zero_", "resize_as_"}
UNSPECIFIED = re.compile(r"(Tensor.new_)?empty.*|Tensor.resize.*|(linalg.)?qr|geqrf|linalg.eig(vals)?")
UNSPECIFIED_PARTS = {"svd": ("out[0]", "out[2]"), "linalg.svd": ("out[0]", "out[2]"), "linalg.eigh": ("out[1]",)}
TIE_ORDER = {"sort", "argsort", "msort", "topk", "kthvalue", "mode", "median", "nanmedian"}
EXACT = {"Tensor.to", "Tensor.half", "Tensor.bfloat16", "Tensor.float", "Tensor.double", "nextafter"}
HALVES = {"float16", "bfloat16"}
TOLERANCE = defaultdict(lambda: 2e-5, float16=2e-3, complex32=2e-3, bfloat16=1.6e-2)


def encode(value: Any, strided: bool = False, grad: bool = False) -> Any:
    if isinstance(value, torch.Tensor) and value.numel() <= MAX_ELEMENTS:
        array = read(torch, value)
        return Array(array.dtype, array.data, grad and value.requires_grad, strided and value.numel() > 1)
    if isinstance(value, torch.Size):
        return Named("Size", list(value))
    if isinstance(value, (torch.dtype, torch.memory_format, torch.layout)):
        return Named(str(value).removeprefix("torch."))
    if isinstance(value, (torch.device, str)) and str(value) == "cpu":
        return Named("device", "cpu")
    if isinstance(value, dict):
        return {key: encode(item, strided, grad) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(encode(item, strided, grad) for item in value)
    if value is None or value is Ellipsis or isinstance(value, (int, float, complex, str, slice)):
        return value
    raise ValueError("too large or not encodable")


def sensitivity(case: Case) -> dict[str, np.ndarray]:
    """How far each result moves when the inputs move by an ulp or two, as reordered sums make them."""
    rng = np.random.default_rng(0)
    moved: dict[str, np.ndarray] = {}
    for _ in range(8):
        nudged = copy.deepcopy(case)
        for _, item in leaves([nudged.args, nudged.kwargs, nudged.module]):
            if isinstance(item, Array) and item.data.dtype.kind in "fc":
                item.data *= 1 + torch.finfo(getattr(torch, item.dtype)).eps * rng.integers(-1, 2, item.data.shape)
        try:
            results = run(torch, nudged)
        except Exception:  # the nudge left the op's domain
            continue
        for path, want in case.expected.items():
            if want.data.dtype.kind in "fc" and repr(got := read(torch, results.get(path))) == repr(want):
                step = abs(got.data.astype(np.complex128) - want.data)
                # A jump (floor, sign) is not rounding noise and must not widen the tolerance.
                limit = min(0.1, 500 * TOLERANCE[want.dtype]) * np.maximum(1, abs(want.data))
                moved[path] = np.maximum(moved.get(path, 0), np.where(step < limit, step, 0))
    return moved


def agrees_with_float32(case: Case) -> bool:
    """Some half kernels accumulate in half; an implementation that does better must not fail."""
    wide = copy.deepcopy(case)
    for _, item in leaves([wide.args, wide.kwargs, wide.module]):
        if isinstance(item, Array) and item.dtype in HALVES:
            item.dtype, item.data = "float32", item.data.astype(np.float32)
        elif isinstance(item, Named) and item.name in HALVES:
            item.name = "float32"
    results = run(torch, wide)
    results |= {p: results[p].to(getattr(torch, a.dtype)) for p, a in case.expected.items() if a.dtype in HALVES}
    return not difference(torch, case.expected, results)


def hint(info: Any, dtype: str, floor: float) -> tuple[float, float]:
    """The widest (atol, rtol) that PyTorch allows itself when it compares two runs of this op."""
    atol = rtol = floor
    for entry in info.decorators or ():
        if getattr(entry, "test_name", None) in (None, "test_noncontiguous_samples", "test_compare_cpu"):
            for decorator in getattr(entry, "decorators", [entry]):
                found = getattr(decorator, "d", {}).get(getattr(torch, dtype, None), 0.0)
                atol, rtol = max(atol, getattr(found, "atol", found)), max(rtol, getattr(found, "rtol", 0.0))
    return atol, rtol


def observe(case: Case, info: Any) -> None:
    """Fill in what `case` must produce, or raise ValueError if it is no fair test."""
    results = run(torch, case)
    case.random = not torch.equal(torch.get_rng_state(), torch.manual_seed(RNG_SEED).get_state())
    before = {path: read(torch, tensor) for path, tensor in leaves(prepare(torch, case, "cpu")[1], "input")}
    for path, value in results.items():
        untouched = path in before and not difference(torch, {path: before[path]}, {path: value})
        if not untouched and not (path.startswith("grad") and value is None):
            case.expected[path] = read(torch, value)
    loose = list(case.expected if UNSPECIFIED.fullmatch(case.target) else UNSPECIFIED_PARTS.get(case.target, ()))
    tied = case.target in TIE_ORDER and np.unique(case.args[0].data).size < case.args[0].data.size
    if tied and not case.kwargs.get("stable"):
        loose.append("out" if case.target == "argsort" else "out[1]")
    if case.mode in DIFFERENTIATING and (loose or not any(path.startswith("grad") for path in case.expected)):
        raise ValueError("no well-defined gradient")
    moved = sensitivity(case)
    for path, want in case.expected.items():
        if path in loose:
            want.tolerance = None
        elif want.data.dtype.kind in "fc" and case.target not in EXACT:
            atol, rtol = hint(info, want.dtype, TOLERANCE[want.dtype] * (10 if path.startswith("grad") else 1))
            size = np.nan_to_num(abs(want.data).astype(np.float64), posinf=0)
            want.tolerance = atol + rtol * size + 4 * moved.get(path, 0)
    if not case.random and any(t.dtype in HALVES for t in before.values()) and not agrees_with_float32(case):
        raise ValueError("PyTorch's half kernel is too inexact")
    torch.use_deterministic_algorithms(True, warn_only=True)  # fills fresh memory, exposing reads of it
    try:
        if difference(torch, case.expected, run(torch, case)):
            raise ValueError("not repeatable")
    finally:
        torch.use_deterministic_algorithms(False)


def observe_error(case: Case, sample: Any) -> None:
    call, _ = prepare(torch, case, "cpu")
    try:
        call()
    except sample.error_type as error:
        if re.search(sample.error_regex, str(error)):
            case.raises = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
            case.random = False
            return
    raise ValueError("error depends on aliasing, strides or a test wrapper")


def make_case(info: Any, sample: Any, mode: str, dtype: torch.dtype, strided: bool) -> Case:
    if hasattr(info, "module_cls"):
        init, call = sample.constructor_input, sample.forward_input
        module = info.module_cls(*init.args, **init.kwargs).to(dtype)
        module(*call.args, **call.kwargs)  # sizes lazy modules and moves running statistics
        for parameter in module.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)  # an all-ones weight would hide its own absence
        made = encode((init.args, init.kwargs, dtype, module.state_dict()))
        return Case(info.name, mode, encode(list(call.args), strided), encode(call.kwargs, strided), made)
    sample = getattr(sample, "sample_input", sample)
    args, kwargs = encode(([sample.input, *sample.args], sample.kwargs), strided, mode in DIFFERENTIATING)
    if SWAPPED.fullmatch(info.full_name):
        args[:2] = args[1::-1]
    if info.full_name == "round" and dtype.is_floating_point:  # random values never land on a tie
        args[0].data.flat[::2] = np.floor(args[0].data.flat[::2]) + 0.5
    target = info.name
    if info.full_name in IN_PLACE:
        target = f"Tensor.{target.rstrip('_')}_"
    elif "." not in target and not callable(getattr(torch, target, None)):
        target = f"Tensor.{target}"
    return Case(target, mode, args, kwargs)


def draw(info: Any, mode: str, dtype: torch.dtype, seed: str) -> list[Any]:
    """All of an entry's samples for one mode and dtype, with values and order set by the seed."""
    random.seed(f"{seed} {info.formatted_name} {mode} {dtype}")
    np.random.seed(random.getrandbits(32))
    torch.manual_seed(random.getrandbits(32))
    samples: Any = []
    if hasattr(info, "module_cls"):
        if mode == "forward" and dtype.is_floating_point:
            samples = info.module_inputs_func(info, device="cpu", dtype=dtype, requires_grad=False, training=False)
    elif mode == "errors":
        samples = info.error_inputs("cpu", set_seed=False) if info.error_inputs_func else []
    elif info.supports_dtype(dtype, "cpu") and (mode not in DIFFERENTIATING or info.supports_autograd):
        samples = info.sample_inputs("cpu", dtype, requires_grad=mode in DIFFERENTIATING, set_seed=False)
    samples = list(samples)
    return random.sample(samples, len(samples))


def record(info: Any, options: argparse.Namespace, dropped: Counter[str]) -> Iterator[Case]:
    plan = [("forward", getattr(torch, name)) for name in options.dtypes.split(",")]
    plan += [(mode, torch.float32) for mode in MODES[1:]]
    for mode, dtype in [each for each in plan if each[0] in options.modes.split(",")]:
        kept: Counter[bool] = Counter()  # by case.random, so dropout samples crowd out no others
        for sample in draw(info, mode, dtype, options.seed):
            try:
                case = make_case(info, sample, mode, dtype, options.noncontiguous and mode != "errors")
                case.maps_all = kept.total() % 2 == 1
                if mode == "errors":
                    observe_error(case, sample)
                else:
                    observe(case, info)
            except Exception as error:
                dropped[str(error)[:60] if type(error) is ValueError else "rebuilt call raises"] += 1
                continue
            kept[case.random] += 1
            if mode == "errors" or kept[case.random] <= options.samples:
                yield case
            if mode != "errors" and kept[False] == options.samples:
                break


def used_names() -> set[str]:
    """Names the libraries mention, as paths below `torch` ("Tensor.NAME" for any `.NAME(`)."""
    names = set()
    for library in LIBRARIES:
        spec = importlib.util.find_spec(library)
        if spec is None or spec.origin is None:
            print(f"{library} is not installed, so --only-used will not reflect it")
            continue
        for file in Path(spec.origin).parent.rglob("*.py"):
            text = file.read_text(encoding="utf-8", errors="replace")
            for root, rest in re.findall(r"\b(torch|nn|F)\.([\w.]+)", text):
                names.add({"torch": "", "nn": "nn.", "F": "nn.functional."}[root] + rest)
            methods = re.findall(r"\.(?<!\bnp\.)(?<!\bmath\.)(\w+(?=\()|m?[TH]\b)", text)
            names.update(f"Tensor.{name}" for name in methods if hasattr(torch.Tensor, name))
    return names


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out_dir", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtypes", default="float32,int64,bool")
    parser.add_argument("--modes", default=",".join(MODES))
    parser.add_argument("--share", type=float, default=1.0, help="of the ops, chosen by the seed")
    parser.add_argument("--samples", type=int, default=6, help="most samples per op and dtype")
    parser.add_argument("--noncontiguous", action="store_true", help="pass inputs as strided views")
    options = parser.parse_args()
    if options.samples < 1 or not all(isinstance(getattr(torch, n, 0), torch.dtype) for n in options.dtypes.split(",")):
        parser.error("--samples must be positive and --dtypes must name torch dtypes")
    warnings.simplefilter("ignore")
    options.out_dir.mkdir(parents=True, exist_ok=True)
    (options.out_dir / "index.json").unlink(missing_ok=True)  # written last: it marks a complete recording
    mentioned, index = used_names(), {}
    dropped: Counter[str] = Counter()
    for info in [*(op for op in op_db if not LEFT_OUT.search(op.full_name)), *module_db]:
        if random.Random(f"{options.seed} {info.formatted_name}").random() >= options.share:
            continue
        groups = defaultdict(list)
        for case in record(info, options, dropped):
            category = "random" if case.random else "module" if case.module else "op"
            groups[f"{category}/{getattr(info, 'full_name', info.name)}"].append(case)
        for name, cases in groups.items():
            spellings = {cases[0].target, info.name, *(alias.name for alias in getattr(info, "aliases", ()))}
            used = info.name.startswith("__") or any({s, f"Tensor.{s}"} & mentioned for s in spellings)
            index[name] = {"used": used, "cases": Counter(case.mode for case in cases)}
            file = options.out_dir / f"{name}.pickle"
            file.parent.mkdir(exist_ok=True)
            file.write_bytes(pickle.dumps(cases))
    (options.out_dir / "index.json").write_text(json.dumps(index, indent=1))
    print(f"torch {torch.__version__}: {len(index)} entries; dropped samples: {dict(dropped)}")


if __name__ == "__main__":
    main()
