"""Runs a package's job and imports its modules, offline. applications.py starts it under torchless and under PyTorch.

A job is a script that leaves what it computed in `results`.
"""

import argparse
import fnmatch
import importlib
import ipaddress
import json
import os
import random
import re
import runpy
import sys
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from importlib.metadata import files
from pathlib import Path
from typing import Any

# These do their work when they are imported.
SCRIPTS = re.compile(r"\b(__main__|setup|conftest|tests?|test_\w+|examples?|scripts?|benchmarks?|convert_\w+)\b")


def refuse_network(event: str, arguments: tuple[Any, ...]) -> None:
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    try:
        is_local = host in (None, "localhost") or ipaddress.ip_address(host).is_loopback
    except ValueError:
        is_local = False
    if not is_local:
        raise OSError(f"{host} is out of reach: packages are checked offline")


def modules_of(package: str) -> list[str]:
    paths = (path.with_suffix("").parts for path in files(package) if path.suffix == ".py")
    names = (".".join(parts).removesuffix(".__init__") for parts in paths if all(map(str.isidentifier, parts)))
    return sorted(name for name in names if not SCRIPTS.search(name))


def error_of(name: str, step: Callable[[], object]) -> str:
    try:
        step()
    except (Exception, SystemExit) as error:
        print(f"\n=== {name}", file=sys.stderr)
        traceback.print_exc()
        while error.__cause__:  # lazy importers wrap the error in one of their own
            error = error.__cause__
        return " ".join(f"{type(error).__name__}: {error}".split())[:240]
    return ""


def run_job(package: str, output: Path) -> None:
    import numpy as np

    import torch

    def arrays_in(value: Any) -> list[np.ndarray]:
        if isinstance(value, Mapping | list | tuple):
            items = value.values() if isinstance(value, Mapping) else value
            return [array for item in items for array in arrays_in(item)]
        return [value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)]

    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    script = Path(__file__).with_name("jobs") / f"{package.replace('-', '_')}.py"
    np.savez(output, *arrays_in(runpy.run_path(str(script), run_name="__main__")["results"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--path", action="append", default=[], help="a folder to import from")
    parser.add_argument("package")
    parser.add_argument("report", type=Path)
    parser.add_argument("modules", nargs="*", help="patterns for those to import")
    arguments = parser.parse_args()
    sys.path += arguments.path
    del sys.argv[1:], sys.path[0]
    sys.addaudithook(refuse_network)
    job = error_of("job", partial(run_job, arguments.package, arguments.report.with_suffix(".npz")))
    modules = modules_of(arguments.package)
    chosen = {name for pattern in arguments.modules for name in fnmatch.filter(modules, pattern)}
    imports = {name: error_of(name, partial(importlib.import_module, name)) for name in sorted(chosen)}
    arguments.report.write_text(json.dumps({"job": job, "imports": imports}, indent=1))
    sys.stdout.flush()
    os._exit(0)  # a module may have started a thread that never ends


if __name__ == "__main__":
    main()
