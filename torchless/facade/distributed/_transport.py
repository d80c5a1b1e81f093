"""Moves numpy arrays between the ranks of one group, over MPI.

Every operation is started without blocking and then polled. That lets a rank notice when it waits in vain: for a rank
that has ended, or for longer than the timeout.
"""

from __future__ import annotations

import atexit
import functools
import sys
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from torchless.errors import UnsupportedError

NEEDS_MPI = "Several processes need MPI, which is torchless's `mpi` extra: pip install mpi4py mpich"
_SPIN_SECONDS = 0.002
_NAP_SECONDS = 0.0002


class Solo:
    """The transport of a world with one rank, which needs no MPI."""

    def all_reduce(self, array: np.ndarray, operation: str) -> None:
        """Combine `array` over the ranks, in place. `operation` is the name of one of MPI's."""

    def broadcast(self, array: np.ndarray, root: int) -> None:
        """Overwrite `array` with the root's."""

    def exchange(self, outgoing: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Send one byte array of any length to each rank, and return the one that each rank sent here."""
        return list(outgoing)

    def post(self, array: np.ndarray, peer: int | None, tag: int, *, sending: bool) -> Callable[[], int]:
        """Begin to send or receive. The result waits for the end, and returns the other rank."""
        raise ValueError("A group of one rank has nobody to send to or receive from")

    def subgroup(self, ranks: Sequence[int], name: str, timeout: float) -> Solo:
        return self


class _Job:
    """This process's place in the MPI job. It ends the job on an error, and tells the other ranks when it leaves."""

    def __init__(self) -> None:
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise UnsupportedError(NEEDS_MPI) from error
        self.mpi: Any = MPI
        self.begun: Counter[Hashable] = Counter()  # how many operations this rank has begun on each channel
        self._departed: dict[int, Counter[Hashable]] = {}  # the same for the ranks that have left
        self._farewells = MPI.COMM_WORLD.Dup()
        self._report_error, sys.excepthook = sys.excepthook, self._abort
        atexit.register(self._leave)

    def _abort(self, *error: Any) -> None:
        self._report_error(*error)
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(0.2)  # mpiexec drops the output that it has not forwarded when the job aborts
        self.mpi.COMM_WORLD.Abort(1)

    def departed(self) -> dict[int, Counter[Hashable]]:
        while self._farewells.iprobe():
            rank, begun = self._farewells.recv()
            self._departed[rank] = begun
        return self._departed

    def _leave(self) -> None:
        if self.mpi.Is_finalized():
            return
        rank, size = self._farewells.rank, self._farewells.size
        sends = [self._farewells.isend((rank, self.begun), other) for other in range(size)]
        while len(self.departed()) < size:
            time.sleep(0.01)
        self.mpi.Request.waitall(sends)


_job = functools.cache(_Job)


class OverMpi(Solo):
    def __init__(self, communicator: Any, ranks: Sequence[int], name: str, timeout: float) -> None:
        self._communicator, self._ranks, self._name, self._timeout = communicator, ranks, name, timeout

    @classmethod
    def world(cls, name: str, timeout: float) -> OverMpi:
        communicator = _job().mpi.COMM_WORLD.Dup()
        return cls(communicator, range(communicator.size), name, timeout)

    @property
    def place(self) -> tuple[int, int]:
        """This rank, and the number of ranks."""
        return self._communicator.rank, self._communicator.size

    def _waiter(self, request: Any, channel: Hashable, peers: Iterable[int]) -> Callable[[], int]:
        job = _job()
        job.begun[channel] += 1
        number = job.begun[channel]

        def wait() -> int:
            start, status = time.monotonic(), job.mpi.Status()
            while not request.Test(status):
                waited = time.monotonic() - start
                if waited > self._timeout:
                    raise RuntimeError(f"Timed out after {self._timeout} seconds waiting for the other ranks")
                if waited > _SPIN_SECONDS:
                    for rank, begun in job.departed().items():
                        if rank in peers and begun[channel] < number:
                            raise RuntimeError(f"Rank {rank} ended while this rank was waiting for it")
                    time.sleep(_NAP_SECONDS)
            return int(status.source)

        return wait

    def _finish(self, request: Any) -> None:
        self._waiter(request, self._name, self._ranks)()

    def all_reduce(self, array: np.ndarray, operation: str) -> None:
        mpi = _job().mpi
        self._finish(self._communicator.Iallreduce(mpi.IN_PLACE, array, getattr(mpi, operation)))

    def broadcast(self, array: np.ndarray, root: int) -> None:
        self._finish(self._communicator.Ibcast(array, root))

    def exchange(self, outgoing: Sequence[np.ndarray]) -> list[np.ndarray]:
        sent_sizes = np.array([part.size for part in outgoing], np.int64)
        sizes = np.empty_like(sent_sizes)
        self._finish(self._communicator.Ialltoall(sent_sizes, sizes))
        sent, received = np.concatenate(outgoing), np.empty(sizes.sum(), np.uint8)
        self._finish(self._communicator.Ialltoallv([sent, sent_sizes.tolist()], [received, sizes.tolist()]))
        return np.split(received, sizes.cumsum()[:-1])

    def post(self, array: np.ndarray, peer: int | None, tag: int, *, sending: bool) -> Callable[[], int]:
        if peer is None:
            return self._waiter(self._communicator.Irecv(array, tag=tag), None, ())
        request = (self._communicator.Isend if sending else self._communicator.Irecv)(array, peer, tag)
        ends = (self._communicator.rank, peer) if sending else (peer, self._communicator.rank)
        # A send goes unchecked: a receive from any rank may have taken it without being counted on this channel.
        return self._waiter(request, (self._name, tag, ends), () if sending else (self._ranks[peer],))

    def subgroup(self, ranks: Sequence[int], name: str, timeout: float) -> OverMpi:
        return OverMpi(self._communicator.Create_group(self._communicator.group.Incl(ranks)), ranks, name, timeout)
