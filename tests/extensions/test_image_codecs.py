"""`torchvision.io` gives the pixels that its own codecs give."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from torchvision.io import decode_image, decode_png, encode_jpeg, encode_png, read_file, read_image, write_png

import torch

PIXELS = np.random.RandomState(0).randint(256, size=(4, 6, 8)).astype(np.uint8)
PICTURE = Image.fromarray(PIXELS[..., :4])


def as_tensor(content):
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def saved(picture, format, **options):
    picture.save(file := io.BytesIO(), format, **options)
    return as_tensor(file.getvalue())


def png(channels, bits, *extras):
    """Pillow writes no 16-bit colour."""
    header = struct.pack(">IIBBBBB", 6, 4, bits, [0, 4, 2, 6][channels - 1], 0, 0, 0)
    rows = b"".join(b"\0" + row[:, : channels * bits // 8].tobytes() for row in PIXELS)
    chunks = [b"IHDR" + header, *extras, b"IDAT" + zlib.compress(rows), b"IEND"]
    framed = (struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks)
    return as_tensor(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def animation():
    first, second = PICTURE.convert("RGB"), PICTURE.convert("RGB").rotate(180)
    return saved(first, "GIF", save_all=True, append_images=[second], disposal=1)


ALL, OPAQUE = ("UNCHANGED", "GRAY", "GRAY_ALPHA", "RGB", "RGBA"), ("UNCHANGED", "GRAY", "RGB")
FILES = {
    **{f"png_{count}x{bits}": (png(count, bits), ALL) for count in (1, 2, 3, 4) for bits in (8, 16)},
    "png_srgb": (png(3, 8, b"sRGB\0"), ALL),
    "png_palette": (saved(PICTURE.quantize(24), "PNG"), ALL),
    "png_bits": (saved(PICTURE.convert("1"), "PNG"), OPAQUE),
    **{f"jpeg_{mode}": (saved(PICTURE.convert(mode), "JPEG"), OPAQUE) for mode in ("L", "RGB", "CMYK")},
    "webp": (saved(PICTURE, "WEBP", lossless=True), OPAQUE),
    "gif": (saved(PICTURE, "GIF"), OPAQUE),
    "gif_frames": (animation(), OPAQUE),
}


@pytest.mark.parametrize("name", FILES)
def test_decoding(name, expect):
    data, modes = FILES[name]
    expect({mode: decode_image(data, mode).numpy() for mode in modes})


@pytest.mark.parametrize("format", ["PNG", "JPEG"])
def test_exif_orientation(format, expect):
    for orientation in range(9):
        (exif := Image.Exif())[0x0112] = orientation
        expect(decode_image(saved(PICTURE.convert("L"), format, exif=exif.tobytes()), apply_exif_orientation=True))


def test_encoding_and_files(tmp_path, expect):
    picture = torch.from_numpy(PIXELS[..., :3]).permute(2, 0, 1)
    write_png(picture[:1], tmp_path / "é.png")
    expect([read_image(tmp_path / "é.png"), decode_png(encode_png(picture)).stride()])
    expect(decode_image(encode_jpeg(picture, 60)))
    expect.raises(lambda: read_file(tmp_path / "absent.png"))
    expect.raises(lambda: encode_png(picture.float()))
    expect.raises(lambda: decode_png(encode_jpeg(picture)))
    expect.raises(lambda: decode_image(encode_png(picture)[:60]))
    expect.raises(lambda: decode_image(encode_jpeg(picture), "RGBA"))
