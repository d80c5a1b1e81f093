"""torchrun's interface, which `accelerate launch` calls. It hands the job to `mpiexec`."""

import argparse
import os
import shutil
import subprocess
import sys

from torch.distributed._launch import mpiexec_line
from torch.distributed._transport import NEEDS_MPI
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torchless.errors import UnsupportedError


def get_args_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Run a script on several ranks, through mpiexec.")
    parser.add_argument("--nproc-per-node", "--nproc_per_node", default="1", help="ranks on each machine")
    parser.add_argument("--nnodes", default="1", help="number of machines")
    parser.add_argument("--standalone", action="store_true", help="one machine, which is the default")
    parser.add_argument("-m", "--module", action="store_true", help="the script is a module, as in python -m")
    parser.add_argument("--no-python", "--no_python", action="store_true", help="the script is a program")
    parser.add_argument("training_script")
    parser.add_argument("training_script_args", nargs=argparse.REMAINDER)
    return parser


def run(args: argparse.Namespace) -> None:
    python = [] if args.no_python else [sys.executable, "-u", *(["-m"] if args.module else [])]
    command = [*python, args.training_script, *args.training_script_args]
    ranks, machines = int(args.nproc_per_node), int(args.nnodes)
    if machines > 1:
        line = mpiexec_line(ranks * machines, ["-ppn", str(ranks), "-hosts", "HOST1,HOST2", *command])
        raise UnsupportedError(f"MPI starts the ranks of all machines at once. On one of them, run: {line}")
    # PyPI's mpich puts mpiexec beside Python, in an environment that may not be on the PATH.
    mpiexec = shutil.which("mpiexec", path=os.path.dirname(sys.executable)) or shutil.which("mpiexec")
    if mpiexec is None:
        raise UnsupportedError(NEEDS_MPI)
    if status := subprocess.call([mpiexec, "-n", str(ranks), *command]):
        raise ChildFailedError(f"`{mpiexec_line(ranks, command)}` failed with exit code {status}")


if __name__ == "__main__":
    run(get_args_parser().parse_args())
