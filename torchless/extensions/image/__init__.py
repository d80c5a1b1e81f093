"""The operators behind `torchvision.io`. Pictures are channels last in memory, as its own are.

Files are taken apart here, and only their pixels go to Pillow's codecs. `Image.open` would bring its own limits and its
own reading of metadata, and obey settings that belong to the program.
"""

import contextlib
import io
import re
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, features

import torch
from torch import Tensor
from torchless.extensions.image import exif, gif, jpeg, png, webp
from torchless.extensions.image.modes import UNCHANGED
from torchless.extensions.serving import release_of, serve

_RELEASE = release_of("torchvision")
# Each format's first bytes, and the function that gives a file's pixels and its EXIF block.
_FORMATS = {
    "JPEG": (rb"\xff\xd8", jpeg.decode),
    "PNG": (re.escape(png.SIGNATURE), png.decode),
    "WEBP": (rb"RIFF....WEBP", webp.decode),
    "GIF": (rb"GIF", gif.decode),
}


def _bytes_of(data: Tensor) -> bytes:
    if data.dtype is not torch.uint8 or data.dim() != 1 or not data.is_cpu:
        raise RuntimeError(
            f"A file's bytes are a 1-dimensional uint8 tensor on the CPU, not {data.dtype} {list(data.shape)} on "
            f"{data.device}"
        )
    return data.numpy().tobytes()


def _from_bytes(content: Any) -> Tensor:
    return torch.from_numpy(np.frombuffer(bytearray(content), np.uint8))


@contextlib.contextmanager
def _as_runtime_error(context: str) -> Iterator[None]:
    try:
        yield
    except struct.error as error:
        raise RuntimeError(f"{context}: it is cut short or damaged") from error
    except (OSError, ValueError, EOFError, IndexError, zlib.error) as error:
        raise RuntimeError(f"{context}: {error}") from error


def read_file(filename: str) -> Tensor:
    with _as_runtime_error("The file cannot be read"):
        content = Path(filename).read_bytes()
    if not content:
        raise RuntimeError(f"{filename} is empty")
    return _from_bytes(content)


def write_file(filename: str, data: Tensor) -> Tensor | None:
    content = _bytes_of(data)
    with _as_runtime_error("The file cannot be written"):
        Path(filename).write_bytes(content)
    return data if _RELEASE >= (0, 29) else None


def _decoder(*formats: str) -> Any:
    def decode(data: Tensor, mode: int = UNCHANGED, apply_exif_orientation: bool = False) -> Tensor:
        content = _bytes_of(data)
        with _as_runtime_error(f"The picture cannot be decoded as {' or '.join(formats)}"):
            known = (_FORMATS[name] for name in formats)
            if not (read := next((read for start, read in known if re.match(start, content, re.DOTALL)), None)):
                raise ValueError("its first bytes are those of no such file")
            pixels, tiff = read(content, mode)
        picture = torch.from_numpy(np.atleast_3d(pixels)).movedim(-1, -3)
        return exif.upright(picture, tiff) if apply_exif_orientation else picture

    return decode


def _decode_jpeg_to(data: Tensor, mode: int, device: torch.device) -> Tensor:
    return _decode_jpeg(data, mode).to(device).contiguous()


def _in_8_bits(picture: Tensor) -> Tensor:
    if picture.dtype is not torch.uint8:
        raise RuntimeError("Before 0.20, torchvision decodes pictures of at most 8 bits")
    return picture


def _decode_early_png(data: Tensor, mode: int, allow_16_bits: bool, apply_exif_orientation: bool = False) -> Tensor:
    picture = _decoder("PNG")(data, mode, apply_exif_orientation)
    return picture.int() if allow_16_bits and picture.dtype is torch.uint16 else _in_8_bits(picture)


def _encode(picture: Tensor, format: str, **options: int) -> Tensor:
    if picture.dtype is not torch.uint8 or picture.dim() != 3 or len(picture) not in (1, 3) or not picture.is_cpu:
        raise RuntimeError(
            f"A {format} file is made from a uint8 tensor of 1 or 3 channels, a height and a width, on the CPU, not "
            f"from {picture.dtype} {list(picture.shape)} on {picture.device}"
        )
    with _as_runtime_error(f"The picture cannot be encoded as {format}"):
        Image.fromarray(picture.permute(1, 2, 0).squeeze(2).numpy()).save(file := io.BytesIO(), format, **options)
    return _from_bytes(file.getbuffer())


def encode_png(picture: Tensor, level: int) -> Tensor:
    if not 0 <= level <= 9:
        raise RuntimeError(f"A PNG file's compression level is between 0 and 9, not {level}")
    return _encode(picture, "PNG", compress_level=level)


def encode_jpeg(picture: Tensor, quality: int) -> Tensor:
    return _encode(picture, "JPEG", quality=quality)


_decode_jpeg, _DECODING = _decoder("JPEG"), "(Tensor data, int mode, bool apply_exif_orientation=False) -> Tensor"
_decode_any = _decoder(*_FORMATS)
if _RELEASE >= (0, 20):
    serve("image", {f"decode_image{_DECODING}": _decode_any, f"decode_png{_DECODING}": _decoder("PNG")})
else:
    serve(
        "image",
        {
            f"decode_image{_DECODING}": lambda *arguments: _in_8_bits(_decode_any(*arguments)),
            f"decode_png{_DECODING.replace('mode,', 'mode, bool allow_16_bits,')}": _decode_early_png,
            "decode_jpeg_cuda(Tensor data, int mode, Device device) -> Tensor": _decode_jpeg_to,
        },
    )
serve(
    "image",
    {
        "read_file(str filename) -> Tensor": read_file,
        f"write_file(str filename, Tensor data) -> {'Tensor' if _RELEASE >= (0, 29) else '()'}": write_file,
        f"decode_jpeg{_DECODING}": _decode_jpeg,
        "decode_webp(Tensor encoded_data, int mode) -> Tensor": _decoder("WEBP"),
        "decode_gif(Tensor encoded_data) -> Tensor": _decoder("GIF"),
        "encode_png(Tensor data, int compression_level) -> Tensor": encode_png,
        "encode_jpeg(Tensor data, int quality) -> Tensor": encode_jpeg,
        "decode_jpegs_cuda(Tensor[] encoded_images, int mode, Device device) -> Tensor[]": (
            lambda files, mode, device: [_decode_jpeg_to(data, mode, device) for data in files]
        ),
        "encode_jpegs_cuda(Tensor[] decoded_images, int quality) -> Tensor[]": (
            lambda pictures, quality: [encode_jpeg(each.cpu(), quality).to(each.device) for each in pictures]
        ),
        "_is_compiled_against_turbo() -> bool": lambda: bool(features.check_feature("libjpeg_turbo")),
    },
)
