"""Installs packages that depend on torch, each in an environment of its own, and compares them with PyTorch.

    python conformance/applications/applications.py PYTORCH_PYTHON FOLDER [PATTERN...]

Each package of packages.txt is installed, runs its job from jobs/, and has all of its modules imported. PyTorch then
does the same with the very same libraries. FOLDER keeps the logs and results, from which the table in
docs/ecosystem.md is rewritten. Patterns such as 'timm*' select packages. A package that fails keeps its environment.
"""

import argparse
import fnmatch
import json
import math
import os
import re
import shutil
import subprocess
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
PAGE = ROOT / "docs/ecosystem.md"
HEADING = "| Rank | Package | Version | Installs | Modules that import | Runs | Matches |"
TOLERANCE = 1e-3  # of a result's largest value
TIME_LIMIT = 900
UV = (sys.executable, "-m", "uv", "--quiet")
SWITCHES = {
    **dict.fromkeys(("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "YOLO_OFFLINE", "DO_NOT_TRACK", "OMP_NUM_THREADS"), "1"),
    "PYANNOTE_METRICS_ENABLED": "0",
    "WANDB_MODE": "disabled",
    "KERAS_BACKEND": "torch",
    "MPLBACKEND": "agg",
    "PYTHONHASHSEED": "0",
}


@dataclass(frozen=True)
class Package:
    rank: int
    name: str
    version: str
    beside: list[str]

    def __str__(self) -> str:
        return f"{self.name}=={self.version}"


@dataclass
class Result:
    """An error is the empty string where there was none."""

    install_error: str = ""
    modules: int = 0  # that import here or under PyTorch
    import_errors: dict[str, str] = field(default_factory=dict)
    job_error: str = ""
    reference_error: str = ""
    distance: float = math.inf

    def failures(self) -> set[str]:
        """`install`, `job`, and modules' names."""
        is_wrong = not (self.reference_error or self.distance <= TOLERANCE)
        return {"install"} if self.install_error else {*self.import_errors, *["job"] * bool(self.job_error or is_wrong)}


def listed_packages() -> list[Package]:
    lines = (line.split() for line in (HERE / "packages.txt").read_text().splitlines() if not line.startswith("#"))
    return [Package(int(rank), *release.split("=="), beside) for rank, release, *beside in lines]


def surprises(package: Package, result: Result) -> list[str]:
    """The failures that known_failures.txt does not list, and those that it lists and that are gone."""
    lines = map(str.split, (HERE / "known_failures.txt").read_text().splitlines())
    known, failures = [words[1] for words in lines if words[:1] == [package.name]], result.failures()
    gone = [f"{pattern} fails no more" for pattern in known if not fnmatch.filter(failures, pattern)]
    return gone + sorted(each for each in failures if not any(fnmatch.fnmatch(each, pattern) for pattern in known))


def site_packages(python: Path) -> Path:
    program = "import sysconfig; print(sysconfig.get_path('purelib'))"
    return Path(subprocess.check_output([python, "-c", program], text=True).strip())


def run(*command: object, **options: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if done.returncode:
        raise RuntimeError(" ".join((done.stderr or done.stdout).split())[-600:])
    return done.stdout


def install(package: Package, venv: Path) -> None:
    """As the README says to, and with nothing for `pip check` to hold against torchless."""
    python = venv / "bin/python"
    run(*UV, "venv", "--clear", "--python", sys.executable, venv)
    run(*UV, "pip", "install", "--python", python, "--editable", ROOT)
    constraint = re.search(r"UV_CONSTRAINT=(\S+)", run(venv / "bin/torchless", "install"))[1]
    environment = os.environ | {"UV_CONSTRAINT": constraint}
    run(*UV, "pip", "install", "--python", python, package, *package.beside, env=environment)
    checked = subprocess.run([sys.executable, "-m", "pip", "--python", python, "check"], capture_output=True, text=True)
    if complaints := re.findall(r"^torchless .*|.*(?:requires|requirement) torch\b(?!-).*", checked.stdout, re.M):
        raise RuntimeError(f"pip check: {' '.join(complaints)}")


def probe(package: Package, folder: Path, side: str, command: list[object], modules: list[str]) -> dict:
    """Runs probe.py in an empty folder, which is also its home."""
    home, report = folder / "home", folder / f"{side}.json"
    shutil.rmtree(home, ignore_errors=True)
    home.mkdir()
    report.unlink(missing_ok=True)
    cache = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
    environment = {"TORCHLESS_CACHE": f"{cache}/torchless", **os.environ, **SWITCHES, "HOME": str(home)}
    environment["TORCHLESS"] = str(int(side == "torchless"))
    environment["PYTHONPYCACHEPREFIX"] = str(folder.parent / "bytecode")
    environment.pop("PYTHONPATH", None)
    with open(folder / f"{side}.log", "w") as log:
        options = dict(cwd=home, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, timeout=TIME_LIMIT)
        try:
            ending = f"exit code {subprocess.run([*command, package.name, report, *modules], **options).returncode}"
        except subprocess.TimeoutExpired:
            ending = f"over {TIME_LIMIT} s"
    return json.loads(report.read_text()) if report.exists() else {"job": ending, "imports": {}}


def reference_command(reference: Path, venv: Path) -> list[object]:
    """PyTorch's own packages come first, and then the package's environment."""
    site, own, links = site_packages(reference), site_packages(venv / "bin/python"), venv / "pytorch"
    links.mkdir()
    names = {
        "torch",
        "torchgen",
        "functorch",
        *(name for name in ("torchvision", "torchaudio") if (own / name).exists()),
    }
    for path in site.iterdir():
        if path.name.partition("-")[0] in names:
            (links / path.name).symlink_to(path)
    return [reference, "-S", HERE / "probe.py", "--path", links, "--path", own]


def distance(ours: dict[str, np.ndarray], theirs: dict[str, np.ndarray]) -> float:
    """The largest difference, as a share of its result's largest value."""
    if [(each.shape, each.dtype) for each in ours.values()] != [(each.shape, each.dtype) for each in theirs.values()]:
        return math.inf
    pairs = zip(ours.values(), (each.astype(np.result_type(each, np.float64)) for each in theirs.values()))
    shares = [abs(mine - other).max(initial=0) / abs(other).max(initial=1e-6) for mine, other in pairs]
    return float(np.nan_to_num(np.max(shares), nan=math.inf))


def check(package: Package, folder: Path, reference: Path) -> Result:
    venv = folder.parent / "venv"  # made anew in one place, so that the bytecode of common libraries stays valid
    try:
        install(package, venv)
    except RuntimeError as error:
        return Result(install_error=str(error))
    ours = probe(package, folder, "torchless", [venv / "bin/python", HERE / "probe.py"], ["*"])
    failed = {module: error for module, error in ours["imports"].items() if error}
    theirs = probe(package, folder, "pytorch", reference_command(reference, venv), list(failed))
    errors = {module: error for module, error in failed.items() if not theirs["imports"].get(module)}
    result = Result("", len(ours["imports"]) - len(failed) + len(errors), errors, ours["job"], theirs["job"])
    if not (ours["job"] or theirs["job"]):
        result.distance = distance(*(dict(np.load(folder / f"{side}.npz")) for side in ("torchless", "pytorch")))
    return result


def row(package: Package, result: Result) -> str:
    cells = ["**no**", "", "", ""]
    if not result.install_error:
        imported = f"{result.modules - len(result.import_errors)} of {result.modules}"
        cells = ["yes", f"**{imported}**" if result.import_errors else imported, "**no**", ""]
    if not (result.install_error or result.job_error):
        error = f"{result.distance:.0e}" if result.distance else "exactly"
        verdict = error if result.distance <= TOLERANCE else f"**no**: {error}"
        cells[2:] = "yes", "not compared" if result.reference_error else verdict
    return f"| {' | '.join(map(str, (package.rank, package.name, package.version, *cells)))} |"


def print_errors(result: Result) -> None:
    by_error: dict[str, list[str]] = {}
    steps = {"install": result.install_error, "job": result.job_error, "PyTorch's job": result.reference_error}
    for step, error in (steps | result.import_errors).items():
        by_error.setdefault(error, []).append(step)
    for error, (first, *more) in by_error.items():
        if error:
            print(f"    {first}{f' and {len(more)} more' * bool(more)}: {error}")


def rewrite_table(rows: list[str]) -> None:
    table = "\n".join([HEADING, "|---" * 7 + "|", *rows, ""])
    PAGE.write_text(re.sub(rf"{re.escape(HEADING)}\n(\|.*\n)*", lambda match: table, PAGE.read_text()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("reference", type=Path, help="a Python of this version with PyTorch, and best with torchvision")
    parser.add_argument("folder", type=Path)
    parser.add_argument("patterns", nargs="*", default=["*"])
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    packages, passes = listed_packages(), []
    stored = {str(package): arguments.folder.resolve() / str(package) / "result.json" for package in packages}
    for package in packages:
        if any(fnmatch.fnmatch(str(package), pattern) for pattern in arguments.patterns):
            (folder := stored[str(package)].parent).mkdir(parents=True, exist_ok=True)
            result = check(package, folder, arguments.reference.absolute())
            stored[str(package)].write_text(json.dumps(asdict(result), indent=1))
            shutil.rmtree(folder / "venv", ignore_errors=True)
            print(row(package, result))
            print_errors(result)
            if unexpected := surprises(package, result):
                print(f"    Unexpected: {', '.join(unexpected[:3])}. See {folder}")
                (folder.parent / "venv").rename(folder / "venv")
            passes.append(not unexpected)
    if not passes:
        parser.error("no package of packages.txt matches")
    if all(path.exists() for path in stored.values()):
        rewrite_table([row(each, Result(**json.loads(stored[str(each)].read_text()))) for each in packages])
    print(f"{sum(passes)} passed, {len(passes) - sum(passes)} failed")
    return int(not all(passes))


if __name__ == "__main__":
    sys.exit(main())
