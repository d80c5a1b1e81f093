"""Still WebP files."""

import numpy as np

from torchless.extensions.image.modes import RGB, RGB_ALPHA


def decode(content: bytes, mode: int) -> tuple[np.ndarray, bytes]:
    from PIL._webp import WebPAnimDecoder

    decoder = WebPAnimDecoder(content)
    (width, height), _, _, frames, stored = decoder.get_info()
    if frames > 1 or (content[12:16] == b"VP8X" and content[20] & 2):
        raise ValueError("it is animated")
    pixels = np.frombuffer(decoder.get_next()[0], np.uint8).reshape(height, width, 4)
    has_alpha = mode == RGB_ALPHA or (mode != RGB and stored == "RGBA")
    return pixels[..., : 3 + has_alpha].copy(), b""
