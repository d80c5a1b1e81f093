"""Running totals of the engine's work in this process."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Totals:
    compiled: int = 0  # kernels that went through a compiler
    cache_hits: int = 0  # kernels that the cache spared that
    loaded: int = 0  # kernels made ready to launch, compiled here or read from the cache
    searches: int = 0  # kernels whose variants were timed
    races: int = 0  # classes of shapes for which a GPU's candidates were timed
    tuning_seconds: float = 0.0  # spent on those, compiling the rivals included
    build_seconds: float = 0.0  # spent tracing, compiling and loading them
    gpu_launches: int = 0
    graph_launches: int = 0
    read_backs: int = 0


totals = Totals()
