"""How this process was started, and the `mpiexec` line for when it was started another way."""

import os
import shlex
import sys
import warnings
from collections.abc import Sequence

import torch

# What scripts expect from torchrun, and what MPICH, Intel MPI and Open MPI call it.
_MPI_NAMES = {
    "RANK": ("PMI_RANK", "OMPI_COMM_WORLD_RANK"),
    "WORLD_SIZE": ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE"),
    "LOCAL_RANK": ("MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK"),
    "LOCAL_WORLD_SIZE": ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE"),
}


def _from_mpiexec(name: str) -> str | None:
    return next((os.environ[alias] for alias in _MPI_NAMES[name] if alias in os.environ), None)


def mpi_world_size() -> int:
    return int(_from_mpiexec("WORLD_SIZE") or 1)


def mpiexec_line(processes: object, command: Sequence[str] = ()) -> str:
    """The shell line that runs `command`, by default this program, on several ranks."""
    return f"mpiexec -n {processes} {shlex.join(command or [sys.executable, *sys.orig_argv[1:]])}"


def adopt_environment() -> None:
    if mpi_world_size() > 1:
        for name in _MPI_NAMES:
            if (value := _from_mpiexec(name)) is not None:
                os.environ.setdefault(name, value)
        if not torch.cuda.is_available():
            # Without this switch accelerate joins ranks only on GPUs, and each rank would train alone.
            os.environ.setdefault("ACCELERATE_USE_CPU", "true")
    elif {"ACCELERATE_USE_CPU", "MASTER_ADDR"} <= os.environ.keys() and "WORLD_SIZE" not in os.environ:
        # What `accelerate launch` leaves when it is asked for several processes and finds no GPUs for them.
        warnings.warn(
            f"Only one process was started. To start them all, run: {mpiexec_line(_processes_asked_of_parent())}",
            stacklevel=2,
        )


def _processes_asked_of_parent() -> str:
    import psutil  # a dependency of accelerate, which is the parent

    words = " ".join(psutil.Process(os.getppid()).cmdline()).replace("=", " ").replace("num-", "num_").split()
    return words[words.index("--num_processes") + 1] if "--num_processes" in words[:-1] else "N"
