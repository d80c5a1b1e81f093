"""Tile sizes that suit most GPUs, for ordinary multiplications and for any matrix instruction."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torchless.core.backends.gpu.byte_matmul import Int8Matmul
from torchless.core.backends.gpu.flash_attention import FlashAttention, FlashAttentionBackward
from torchless.core.backends.gpu.implicit_gemm import ImplicitGemm
from torchless.core.backends.gpu.tiled import Serves, Tiled
from torchless.core.backends.gpu.tiled_matmul import TiledMatmul
from torchless.core.tensor import dtypes
from torchless.core.tensor.layout import Layout
from torchless.mappings.kernels.gpu.flash_attention import AttentionTiles
from torchless.mappings.kernels.gpu.tiled_matmul import MatmulTiles
from torchless.mappings.language.gpu_kernel import Mma


def candidates(
    serves: Serves,
    matmuls: Sequence[MatmulTiles],
    convolutions: Sequence[MatmulTiles],
    attention: Sequence[AttentionTiles] = (),
) -> list[Tiled[Any, Any]]:
    """For the operands that `serves` accepts. A convolution on a matrix instruction prefers channels-last.

    Where the first two matmul tiles are large, the one that fills the waves better is preferred.
    """
    rivals = tuple(tiles for tiles in matmuls[:2] if tiles.mma and min(tiles.m, tiles.n) >= 128)
    channels_last = [tiles._replace(channels_last=True) for tiles in convolutions if tiles.mma]
    # In float64 the larger tile of the backward pass would spill.
    backward = {(64, 32, 128): lambda operand: _is_single(operand) and serves(operand), (32, 16, 256): serves}
    return [
        *(TiledMatmul(tiles, serves, rivals=rivals) for tiles in matmuls),
        *(ImplicitGemm(tiles, serves, rivals=rivals) for tiles in (*channels_last, *convolutions)),
        *(FlashAttention(tiles, serves) for tiles in attention),
        *(
            FlashAttentionBackward(AttentionTiles(*sizes, tiles.mma), takes)
            for tiles in attention[:1]
            for sizes, takes in backward.items()
        ),
    ]


def _is_double(operand: Layout) -> bool:
    return operand.dtype is dtypes.float64


def _is_single(operand: Layout) -> bool:
    return not _is_double(operand)


def scalar() -> list[Tiled[Any, Any]]:
    singles = [
        MatmulTiles(128, 128, 16, (2, 4), 2),
        MatmulTiles(64, 64, 16, (2, 2), 2),
        MatmulTiles(64, 64, 16, (1, 2), 2),
        MatmulTiles(32, 64, 16, (2, 2), 2),
    ]
    doubles = MatmulTiles(64, 64, 8, (2, 4), 2), MatmulTiles(32, 32, 8, (2, 2), 2)
    attention = AttentionTiles(64, 32), AttentionTiles(64, 16), AttentionTiles(32, 32), AttentionTiles(16, 16)
    return [
        *candidates(_is_single, singles, ()),
        ImplicitGemm(singles[1]._replace(channels_last=True), _is_single),
        *candidates(_is_single, (), singles),
        *candidates(_is_double, doubles, doubles),
        *candidates(lambda operand: True, (), (), attention),
    ]


def for_bytes(kind: type[Int8Matmul], mma: Mma, serves: Serves, stages: int, resident: int = 1) -> list[Int8Matmul]:
    tiles = (
        MatmulTiles(128, 128, 64, (2, 128 // mma.threads), stages, mma, resident=resident),
        MatmulTiles(64, 64, 64, (2, 2), stages, mma),
        MatmulTiles(16, 64, 64, (1, 4), stages, mma),
    )
    return [kind(each, serves) for each in tiles]


def on_mma(mma: Mma, serves: Serves, itemsize: int = 2, resident: int = 1) -> list[Tiled[Any, Any]]:
    tile_k, warps = 64 // itemsize, 256 // mma.threads
    tiles = (
        MatmulTiles(128, 128, tile_k, (2, warps // 2), 2, mma, resident=resident),
        MatmulTiles(64, 64, tile_k, (2, 2), 2, mma),
        MatmulTiles(16, 64, tile_k, (1, 4), 2, mma),
    )
    return candidates(serves, tiles, tiles[:2], (AttentionTiles(64, 32, 128, mma), AttentionTiles(32, 16, 256, mma)))
