"""The script that starts the tracer, in a Python that need not have torchless: `child.py OUTPUT SEED OPS COMMAND`."""

import importlib.util
import os
import sys
from pathlib import Path

if __name__ == "__main__":
    output, seed, ops, *command = sys.argv[1:]
    sys.path[:] = [folder for folder in sys.path if Path(folder) != Path(__file__).resolve().parent]
    if "torchless" not in sys.modules:
        # By its path: putting the package's folder on sys.path would bring along a whole environment.
        spec = importlib.util.spec_from_file_location("torchless", Path(__file__).parents[2] / "__init__.py")
        assert spec and spec.loader
        sys.modules["torchless"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["torchless"])
    if os.environ["TORCHLESS"] == "1":
        sys.modules["torchless"].activate()
    for needed in ("torch", "numpy"):
        if not importlib.util.find_spec(needed):
            sys.exit(f"{sys.executable} has no {needed}")

    from torchless.porting.compare import tracer

    sys.exit(tracer.main(output, int(seed), ops == "True", command))
