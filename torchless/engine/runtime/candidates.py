"""The kernels that a back end offers for the heavy primitives, as data. `core.routes` fits them to operands."""

from typing import NamedTuple


class Tiles(NamedTuple):
    """A product or a convolution in which each work group makes one tile of the result."""

    rows: int
    columns: int
    depth: int  # of the operands, at a time
    warps: tuple[int, int]  # down and across. Each takes a multiple of 16 rows and of 16 columns
    stages: int  # of the operands, which are fetched while an earlier one is multiplied
    tensor_cores: bool = False


class AttentionTiles(NamedTuple):
    """Attention in one kernel, which stores no score."""

    queries: int  # of a work group: 16 for each warp
    keys: int  # at a time
    widest_head: int = 256
    tensor_cores: bool = False


class Scheduled(NamedTuple):
    """A product by the kernel that tinygrad schedules for its sizes."""

    tensor_cores: bool


class Candidates(NamedTuple):
    """For one dtype, in order of preference. Without one that fits, a primitive takes its plain kernel."""

    product: tuple[Tiles | Scheduled, ...] = ()
    convolution: tuple[Tiles, ...] = ()
    attention: tuple[AttentionTiles, ...] = ()
