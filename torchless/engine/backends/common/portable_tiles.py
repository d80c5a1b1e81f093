"""Tiles of ordinary multiplications, which any GPU runs."""

from tinygrad import dtypes
from tinygrad.dtype import DType

from torchless.engine.runtime.candidates import AttentionTiles, Candidates, Scheduled, Tiles

_LARGE = Tiles(128, 128, 16, (2, 4), 2)
_SMALL = Tiles(64, 64, 16, (2, 2), 2), Tiles(64, 64, 16, (1, 2), 2), Tiles(32, 64, 16, (2, 2), 2)
_DOUBLE = Tiles(64, 64, 8, (2, 2), 2), Tiles(32, 32, 8, (2, 2), 2)
_ATTENTION = AttentionTiles(64, 32), AttentionTiles(64, 16), AttentionTiles(32, 32), AttentionTiles(16, 16)


def candidates(dtype: DType, prefers_large: bool) -> Candidates:
    """A large tile takes twice the registers, which not every GPU has."""
    singles = (_LARGE, *_SMALL) if prefers_large else (*_SMALL, _LARGE)
    tiles = _DOUBLE if dtype == dtypes.float64 else singles
    return Candidates((*tiles, Scheduled(tensor_cores=False)), tiles, _ATTENTION)
