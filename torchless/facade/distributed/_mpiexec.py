"""Recognises a process that `mpiexec` started, and gives it the variables that scripts expect from torchrun."""

import multiprocessing
import os

import torch

# What MPICH, Intel MPI and Open MPI call them.
_MPI_NAMES = {
    "RANK": ("PMI_RANK", "OMPI_COMM_WORLD_RANK"),
    "WORLD_SIZE": ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE"),
    "LOCAL_RANK": ("MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK"),
    "LOCAL_WORLD_SIZE": ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE"),
}


def _from_mpiexec(name: str) -> str | None:
    return next((os.environ[alias] for alias in _MPI_NAMES[name] if alias in os.environ), None)


def world_size() -> int:
    """1 also in the ranks of another launcher that `mpiexec` started, which inherit its variables."""
    if "TORCHELASTIC_RUN_ID" in os.environ or multiprocessing.parent_process():
        return 1
    return int(_from_mpiexec("WORLD_SIZE") or 1)


def adopt_environment() -> None:
    if world_size() > 1:
        for name in _MPI_NAMES:
            if (value := _from_mpiexec(name)) is not None:
                os.environ.setdefault(name, value)
        if not torch.cuda.is_available():
            # Without this switch accelerate joins ranks only on GPUs, and each rank would train alone.
            os.environ.setdefault("ACCELERATE_USE_CPU", "true")
