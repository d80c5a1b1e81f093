"""`torchvision.io` gives the pixels that its own codecs give."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile
from releases import RELEASE, since
from torchvision.io import (
    ImageReadMode,
    decode_image,
    decode_png,
    encode_jpeg,
    encode_png,
    read_file,
    read_image,
    write_png,
)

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


def with_palette():
    """Pillow's own quantiser orders the colours by the C library's sort."""
    picture = Image.fromarray(PIXELS[..., 0] % 24)
    picture.putpalette(PIXELS[..., 4:].tobytes(), "RGBA")
    return picture


def animation():
    first, second = PICTURE.convert("RGB"), PICTURE.convert("RGB").rotate(180)
    return saved(first, "GIF", save_all=True, append_images=[second], disposal=1)


def patched_animation(disposal):
    frames = [PICTURE.convert("RGB").quantize(8, Image.Quantize.MEDIANCUT) for _ in range(3)]
    frames[1].paste(2, (1, 1, 3, 3))
    frames[2].paste(5, (3, 0, 5, 2))
    return saved(frames[0], "GIF", save_all=True, append_images=frames[1:], disposal=disposal, transparency=2)


MODES = {**ImageReadMode.__members__, "RGBA": ImageReadMode.RGB_ALPHA}
ALL, OPAQUE = ("UNCHANGED", "GRAY", "GRAY_ALPHA", "RGB", "RGBA"), ("UNCHANGED", "GRAY", "RGB")
FILES = {
    **{f"png_{count}x{bits}": (png(count, bits), ALL) for count in (1, 2, 3, 4) for bits in (8, 16)},
    "png_srgb": (png(3, 8, b"sRGB\0"), ALL),
    "png_palette": (saved(with_palette(), "PNG"), ALL),
    "png_bits": (saved(PICTURE.convert("1"), "PNG"), ALL),
    **{f"jpeg_{mode}": (saved(PICTURE.convert(mode), "JPEG"), OPAQUE) for mode in ("L", "RGB", "CMYK")},
    "webp": (saved(PICTURE, "WEBP", lossless=True), OPAQUE),
    "gif": (saved(PICTURE, "GIF"), OPAQUE),
    "gif_frames": (animation(), OPAQUE),
    **{f"gif_disposal_{method}": (patched_animation(method), OPAQUE[:1]) for method in (2, 3)},
    "png_gamma": (png(3, 16, b"gAMA" + struct.pack(">I", 220_000)), ALL),
}


@pytest.mark.parametrize("name", FILES)
def test_decoding(name, expect):
    data, modes = FILES[name]
    if RELEASE < 20 and name.endswith(("x16", "gamma")):
        pytest.skip("needs torchvision 0.20")
    expect({mode: decode_image(data, MODES[mode]).numpy() for mode in modes})


@pytest.mark.skipif(RELEASE >= 20, reason="later releases give uint16")
def test_early_releases_read_16_bits_only_when_asked():
    data = png(1, 16)
    pixels = torch.ops.image.decode_png(data, 0, True)
    assert pixels.dtype is torch.int32
    assert pixels[0].tolist() == np.array(Image.open(io.BytesIO(data.numpy().tobytes()))).tolist()
    with pytest.raises(RuntimeError, match="8 bits"):
        decode_image(data)


@since(18)
@pytest.mark.parametrize("format", ["PNG", "JPEG"])
def test_exif_orientation(format, expect):
    for orientation in range(9):
        (exif := Image.Exif())[0x0112] = orientation
        expect(decode_image(saved(PICTURE.convert("L"), format, exif=exif.tobytes()), apply_exif_orientation=True))


def test_encoding_and_files(tmp_path, expect):
    picture = torch.from_numpy(PIXELS[..., :3]).permute(2, 0, 1)
    write_png(picture[:1], str(tmp_path / "é.png"))
    expect([read_image(str(tmp_path / "é.png")), decode_png(encode_png(picture)).stride()])
    expect(decode_image(encode_jpeg(picture, 60)))
    expect.raises(lambda: read_file(str(tmp_path / "absent.png")))
    expect.raises(lambda: encode_png(picture.float()))
    expect.raises(lambda: decode_png(encode_jpeg(picture)))
    expect.raises(lambda: decode_image(encode_png(picture)[:60]))
    expect.raises(lambda: decode_image(encode_jpeg(picture), MODES["RGBA"]))


def inserted(data, at, content):
    return torch.cat([data[:at], as_tensor(content), data[at:]])


@since(18)
def test_only_the_first_exif_block_turns_a_picture(expect):
    (exif := Image.Exif())[0x0112] = 6
    xmp, gray = b'<rdf:Description tiff:Orientation="6"/>', PICTURE.convert("L")
    files = [
        saved(gray, "JPEG", xmp=xmp),
        inserted(saved(gray, "JPEG", exif=exif.tobytes()), 2, b"\xff\xe1\0\x0cnot EXIF.."),
        saved(gray, "JPEG", exif=b"Exif\0\0damaged"),
        png(1, 8, b"iTXtXML:com.adobe.xmp\0\0\0\0\0" + xmp),
    ]
    expect([decode_image(data, apply_exif_orientation=True) for data in files])


def test_metadata_that_pillow_refuses_is_skipped(expect):
    expect(decode_image(png(1, 8, b"zTXtworkflow\0\0" + zlib.compress(bytes(2_000_000)))))
    expect(decode_image(inserted(png(1, 8), 33, b"\0\0\0\3tEXta\0b" + bytes(4))))
    expect(decode_image(inserted(saved(PICTURE.convert("L"), "JPEG"), 2, b"\xff\xe0\0\x06JFIF")))


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF"])
def test_pillows_settings_change_nothing(format, monkeypatch, expect):
    data = saved(PICTURE.convert("RGB"), format)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    expect(decode_image(data).numpy())
    expect.raises(lambda: decode_image(data[:-20]))
