"""Tiles that any GPU runs: of ordinary multiplications, or of whichever matrix instruction it has."""

from __future__ import annotations

from tinygrad import dtypes
from tinygrad.dtype import DType

from torchless.engine.runtime.candidates import AttentionTiles, Candidates, Cores, Scheduled, Tiles

_LARGE = Tiles(128, 128, 16, (2, 4), 2)
_SMALL = Tiles(64, 64, 16, (2, 2), 2), Tiles(64, 64, 16, (1, 2), 2), Tiles(32, 64, 16, (2, 2), 2)
_DOUBLE = Tiles(64, 64, 8, (2, 2), 2), Tiles(32, 32, 8, (2, 2), 2)
_ATTENTION = AttentionTiles(64, 32), AttentionTiles(64, 16), AttentionTiles(32, 32), AttentionTiles(16, 16)


def candidates(dtype: DType, prefers_large: bool) -> Candidates:
    """A large tile takes twice the registers, which not every GPU has."""
    singles = (_LARGE, *_SMALL) if prefers_large else (*_SMALL, _LARGE)
    tiles = _DOUBLE if dtype == dtypes.float64 else singles
    return Candidates((*tiles, Scheduled(cores=False)), tiles, _ATTENTION)


def of_convolutions(*tiles: Tiles) -> tuple[Tiles, ...]:
    return (*(each._replace(channels_last=True) for each in tiles), *tiles)


def on_cores(cores: Cores, dtype: DType) -> Candidates:
    depth, warps = 64 // dtype.itemsize, 256 // cores.threads
    tiles = (
        Tiles(128, 128, depth, (2, warps // 2), 2, cores),
        Tiles(64, 64, depth, (2, 2), 2, cores),
        Tiles(16, 64, depth, (1, 4), 2, cores),
    )
    attention = AttentionTiles(64, 32, 128, cores), AttentionTiles(32, 16, 256, cores)
    return Candidates(tiles, of_convolutions(*tiles[:2]), attention)
