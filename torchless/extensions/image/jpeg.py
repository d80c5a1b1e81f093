"""JPEG files, as libjpeg reads them."""

import re
import struct

import numpy as np
from PIL import Image

from torchless.extensions.image.modes import GRAY, RGB, UNCHANGED

_SEGMENT = re.compile(rb"\xff([^\x00\x01\xd0-\xd9\xff])(..)", re.DOTALL)  # other markers have no length or contents
_FRAME_HEADERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_APP1, _START_OF_SCAN = 0xE1, 0xDA
_STORED = {1: "L", 3: "RGB", 4: "CMYK"}


def _segments(content: bytes) -> dict[int, bytes]:
    """The first of each kind, up to the first scan."""
    segments: dict[int, bytes] = {}
    end = 2
    while (found := _SEGMENT.search(content, end)) and found[1][0] != _START_OF_SCAN:
        end = max(found.end(), found.start(2) + int.from_bytes(found[2]))
        segments.setdefault(found[1][0], content[found.end() : end])
    return segments


def decode(content: bytes, mode: int) -> tuple[np.ndarray, bytes]:
    if mode not in (UNCHANGED, GRAY, RGB):
        raise ValueError("a JPEG file is read as UNCHANGED, GRAY or RGB")
    segments = _segments(content)
    header = next((body for kind, body in segments.items() if kind in _FRAME_HEADERS), b"")
    bits, height, width, channels = struct.unpack_from(">BHHB", header)
    if bits != 8 or channels not in _STORED or not height * width:
        raise ValueError(f"it has {width} x {height} pixels, of {channels} channels of {bits} bits")
    wanted = _STORED[mode or channels]
    if channels == 4 and mode:  # libjpeg does not convert these, and the file holds them inverted
        image = Image.frombytes("CMYK", (width, height), content, "jpeg", "CMYK;I", "").convert("RGB").convert(wanted)
    else:
        image = Image.frombytes(wanted, (width, height), content, "jpeg", wanted, "")
    return np.array(image), segments.get(_APP1, b"")[len(b"Exif\0\0") :]
