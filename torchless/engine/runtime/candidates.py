"""The kernels that a back end offers for the heavy primitives, as data. `core.routes` fits them to operands."""

from __future__ import annotations

import operator
from typing import NamedTuple


class Cores(NamedTuple):
    """A matrix instruction, which a warp runs together. `mappings.language.gpu_kernel.Cores` explains the fields."""

    name: str
    threads: int
    left: tuple[str, str]
    right: tuple[str, str]
    result: tuple[str, str]
    takes: str = "stored"
    is_transposed: bool = False
    copies_async: bool = False

    def __repr__(self) -> str:
        return self.name


class Tiles(NamedTuple):
    """A product or a convolution in which each work group makes one tile of the result."""

    rows: int
    columns: int
    depth: int  # of the operands, at a time
    warps: tuple[int, int]  # down and across. Each takes a multiple of 16 rows and of 16 columns
    stages: int  # of the operands, which are fetched while an earlier one is multiplied
    cores: Cores | None = None
    channels_last: bool = False  # a convolution puts its operands in that order, and loads channels together

    @property
    def uses_tf32(self) -> bool:
        return self.cores is not None and self.cores.takes == "tf32"


class AttentionTiles(NamedTuple):
    """Attention in one kernel, which stores no score."""

    queries: int  # of a work group: 16 for each warp
    keys: int  # at a time
    widest_head: int = 256
    cores: Cores | None = None


class Scheduled(NamedTuple):
    """A product by the kernel that tinygrad schedules for its sizes."""

    cores: bool


class Library(NamedTuple):
    """A product by the vendor's BLAS, through `Device.library_product`."""

    name: str
    uses_tf32: bool = False


class Matrices(NamedTuple):
    """An operand of a library's product. One of its last two strides is 1."""

    dtype: str
    itemsize: int
    strides: tuple[int, int, int]  # between matrices, rows and columns


class Candidates(NamedTuple):
    """For one dtype, in order of preference. Without one that fits, a primitive takes its plain kernel."""

    product: tuple[Tiles | Scheduled | Library, ...] = ()
    convolution: tuple[Tiles, ...] = ()
    attention: tuple[AttentionTiles, ...] = ()

    def before(self, others: Candidates) -> Candidates:
        return Candidates._make(map(operator.add, self, others))
