"""AVIF files, as far as 8 bits a channel."""

from typing import Any

import numpy as np
import PIL

from torchless.extensions.image.modes import RGB, RGB_ALPHA

_TRANSPOSING = (5, 6, 7, 8)  # of EXIF's orientations
# From 13.1 on, Pillow asks for a limit on a frame's pixels. This is libavif's default, which torchcodec keeps.
_SIZE_LIMIT = (16384**2,) if tuple(map(int, PIL.__version__.split(".")[:2])) >= (13, 1) else ()


def depth(content: bytes) -> int:
    """From the flags `high_bitdepth` and `twelve_bit` of the codec's configuration."""
    flags = content[content.index(b"av1C") + 6]
    return 8 if not flags & 0x40 else 12 if flags & 0x20 else 10


def _opened(content: bytes, threads: int = 1) -> Any:
    from PIL._avif import AvifDecoder

    return AvifDecoder(content, "auto", threads)


def probe(content: bytes) -> list[int]:
    size, frames, stored, _, _, orientation, _ = _opened(content).get_info()
    width, height = size[::-1] if orientation in _TRANSPOSING else size
    return [width, height, 3 + stored.endswith("A"), depth(content), frames, -1 if orientation == 1 else orientation]


def decode(content: bytes, mode: int, threads: int) -> tuple[np.ndarray, int]:
    decoder = _opened(content, threads)
    (width, height), count, stored, _, _, orientation, _ = decoder.get_info()
    has_alpha = stored.endswith("A")
    frames = np.full((count, height, width, 3 + (mode == RGB_ALPHA or (mode != RGB and has_alpha))), 255, np.uint8)
    for index, frame in enumerate(frames):
        pixels = np.frombuffer(decoder.get_frame(index, *_SIZE_LIMIT)[0], np.uint8).reshape(height, width, len(stored))
        frame[..., :3] = pixels[..., : len(stored) - has_alpha]
        if has_alpha and frame.shape[2] == 3:  # libavif shows it on black
            frame[...] = (frame * pixels[..., -1:].astype(np.uint16) + 127) // 255
        elif has_alpha:
            frame[..., 3:] = pixels[..., -1:]
    return frames if count > 1 else frames[0], orientation
