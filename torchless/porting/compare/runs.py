"""Starting the two runs of a script."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from torchless.errors import CommandError


def record_reference(python: str, command: list[str], output: Path, seed: int, ops: bool) -> None:
    if not shutil.which(python):
        raise CommandError(f"there is no Python at {python}")
    status = _trace(python, "0", command, output, seed, ops)
    if not output.exists():
        raise CommandError(f"{python} cannot import PyTorch and numpy: name one that can with --reference")
    if status:
        raise CommandError(f"{command[0]} exited with status {status} under PyTorch, so there is nothing to compare")


def record_torchless(command: list[str], output: Path, seed: int, ops: bool) -> int:
    """Returns the script's exit status."""
    status = _trace(sys.executable, "1", command, output, seed, ops)
    if not output.exists():
        raise CommandError("torchless did not start: see the error above, or run `torchless doctor`")
    return status


def _trace(python: str, switch: str, command: list[str], output: Path, seed: int, ops: bool) -> int:
    child = [python, str(Path(__file__).with_name("child.py")), str(output), str(seed), str(ops), *command]
    environment = {"PYTHONHASHSEED": str(seed), **os.environ, "TORCHLESS": switch}
    if switch == "0":  # eager results are the reference, and PyTorch's compilers cannot see through the tracer
        environment |= {"PYTORCH_JIT": "0", "TORCHDYNAMO_DISABLE": "1"}
    # Standard output is kept for the report.
    return subprocess.call(child, env=environment, stdout=sys.stderr)
