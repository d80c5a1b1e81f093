"""How the launchers of several machines meet and keep watch on each other, through the store that one of them serves.

A job is a series of rounds. One ends for everybody when its key `end` is set: a rank has failed, a machine has gone
silent, or a machine has come that there is room for.
"""

from __future__ import annotations

import contextlib
import json
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple
from urllib.parse import urlsplit

from torch.distributed._errors import DistError, DistNetworkError, DistStoreError
from torch.distributed._stores import PrefixStore, TCPStore
from torch.distributed.launcher._config import LaunchConfig
from torchless.errors import UnsupportedError

GROWING = "another machine has come"
_POLL_SECONDS = 0.05
_DEFAULTS = {
    "timeout": 900.0,
    "join_timeout": 600.0,
    "read_timeout": 60.0,
    "last_call_timeout": 30.0,
    "close_timeout": 30.0,
    "keep_alive_interval": 5.0,
    "keep_alive_max_attempt": 3.0,
}


class Place(NamedTuple):
    node_rank: int
    nodes: int
    first_rank: int
    world_size: int


def _endpoint(config: LaunchConfig) -> tuple[str, int]:
    parts = urlsplit(f"//{config.rdzv_endpoint.strip() or 'localhost'}")
    if not parts.hostname or parts.path or (parts.port is None and config.rdzv_backend == "static"):
        raise ValueError(f"The rendezvous endpoint must be HOST:PORT, not {config.rdzv_endpoint!r}")
    return parts.hostname, 29400 if parts.port is None else parts.port


class Nodes:
    def __init__(self, config: LaunchConfig) -> None:
        if config.rdzv_backend not in ("static", "c10d"):
            raise UnsupportedError(f"The rendezvous backend {config.rdzv_backend} is not supported. Use c10d or static")
        options = dict(config.rdzv_configs)
        node_rank, is_host = int(options.pop("rank", 0)), options.pop("is_host", None)
        if options.pop("store_type", "tcp") != "tcp" or options.keys() - _DEFAULTS:
            raise UnsupportedError(f"The rendezvous takes is_host, {', '.join(_DEFAULTS)}; not {config.rdzv_configs}")
        self._config, self._limits = config, _DEFAULTS | {name: float(value) for name, value in options.items()}
        self._fixed_rank = node_rank if config.rdzv_backend == "static" else None
        if not 0 <= node_rank < config.max_nodes:
            raise ValueError(f"The node rank must be less than the {config.max_nodes} nodes, but is {node_rank}")
        # `timeout` is the static backend's name for the other two.
        for name in ("join_timeout", "read_timeout"):
            if name not in options and (self._fixed_rank is not None or "timeout" in options):
                self._limits[name] = self._limits["timeout"]
        self.host, port = _endpoint(config)
        self._serves = node_rank == 0 if self._fixed_rank is not None else str(is_host).lower() not in ("0", "false")
        self._store = self._open(port, must_serve=self._fixed_rank is not None or is_host is not None)
        self.port = self._store.port
        self._job = PrefixStore(f"launcher/{config.run_id}", self._store)
        self._number = int(self._job.compare_set("round", "", "0")) - 1
        self._heard: dict[int, tuple[int, float]] = {}

    def _open(self, port: int, must_serve: bool) -> TCPStore:
        timeout = timedelta(seconds=self._limits["read_timeout"])
        if self._serves:
            try:
                return TCPStore(self.host, port, is_master=True, timeout=timeout)
            except DistNetworkError:  # with c10d, whoever can listen at the endpoint serves it
                if must_serve:
                    raise
                self._serves = False
        return TCPStore(self.host, port, timeout=timeout)

    @property
    def ranks_prefix(self) -> str:
        """Of the keys of this round's ranks."""
        return f"ranks/{self._config.run_id}/{self._number}"

    def _until(self, condition: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def _require(self, condition: Callable[[], bool]) -> None:
        if not self._until(condition, seconds := self._limits["join_timeout"]):
            raise DistStoreError(
                f"Timed out after {seconds:g} seconds at {self.host}:{self.port}: {self._round.add('arrivals', 0)} "
                f"machines came, for a job of {self._config.min_nodes} to {self._config.max_nodes}"
            )

    def next_round(self) -> Place:
        while True:
            self._number += 1
            self._job.compare_set("round", str(self._number - 1), str(self._number))
            self._round = PrefixStore(str(self._number), self._job)
            arrival = self._round.add("arrivals", 1) - 1
            if arrival < (size := self._size(leads=arrival == 0)):
                return self._take_place(arrival if self._fixed_rank is None else self._fixed_rank, size)
            if size < self._config.max_nodes:
                self.end_round(GROWING)
            self._require(lambda: self._round.check(["end"]))

    def _size(self, leads: bool) -> int:
        least, most = self._config.min_nodes, self._config.max_nodes
        if leads:
            self._require(lambda: self._round.add("arrivals", 0) >= (least if self._fixed_rank is None else most))
            self._until(lambda: self._round.add("arrivals", 0) >= most, self._limits["last_call_timeout"])
            self._round.set("size", str(min(self._round.add("arrivals", 0), most)))
        self._require(lambda: self._round.check(["size"]))
        return int(self._round.get("size"))

    def _take_place(self, node_rank: int, size: int) -> Place:
        if self._round.add(f"claims/{node_rank}", 1) > 1:
            self.end_round(f"two machines were given node rank {node_rank}")
        name = self._config.local_addr or socket.gethostname()
        self._round.set(f"node/{node_rank}", json.dumps([self._config.nproc_per_node, name]))
        keys = [f"node/{other}" for other in range(size)]
        self._require(lambda: self._round.check(keys) or self._round.check(["end"]))
        if not self._round.check(keys):
            raise DistError(f"The job cannot start: {self._round.get('end').decode()}")
        counts, self._names = zip(*map(json.loads, self._round.multi_get(keys)))
        self._place, self._heard = Place(node_rank, size, sum(counts[:node_rank]), sum(counts)), {}
        return self._place

    def end_round(self, reason: str) -> None:
        self._round.compare_set("end", "", reason)

    def reason_to_end(self) -> str | None:
        """Also this machine's sign of life. It watches the next machine in the ring."""
        own, watched = self._place.node_rank, (self._place.node_rank + 1) % self._place.nodes
        self._round.add(f"beats/{own}", 1)
        beats, now = self._round.add(f"beats/{watched}", 0), time.monotonic()
        if self._heard.get(watched, (None,))[0] != beats:
            self._heard[watched] = beats, now
        patience = self._limits["keep_alive_interval"] * self._limits["keep_alive_max_attempt"]
        if now - self._heard[watched][1] > patience and not self.all_finished():
            self.end_round(f"node {watched} ({self._names[watched]}) has been silent for {patience:g} seconds")
            self._round.add("left", 1)
            self._heard.clear()
        return self._round.get("end").decode() if self._round.check(["end"]) else None

    def finish(self) -> None:
        self._round.add("finished", 1)

    def all_finished(self) -> bool:
        return self._round.add("finished", 0) >= self._place.nodes

    def leave(self) -> None:
        """The machine that serves the store goes last, so that the others learn how the job ended."""
        with contextlib.suppress(DistError):
            if hasattr(self, "_place"):
                self._round.add("left", 1)
                if self._serves:
                    self._until(lambda: self._round.add("left", 0) >= self._place.nodes, self._limits["close_timeout"])
        for holder in ("_round", "_job", "_store"):  # frees the port, even while a traceback keeps this object
            vars(self).pop(holder, None)
