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
from torchless.extensions.serving import serve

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


def write_file(filename: str, data: Tensor) -> None:
    content = _bytes_of(data)
    with _as_runtime_error("The file cannot be written"):
        Path(filename).write_bytes(content)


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
serve(
    "image",
    {
        "read_file(str filename) -> Tensor": read_file,
        "write_file(str filename, Tensor data) -> ()": write_file,
        f"decode_image{_DECODING}": _decoder("JPEG", "PNG", "WEBP", "GIF"),
        f"decode_png{_DECODING}": _decoder("PNG"),
        f"decode_jpeg{_DECODING}": _decode_jpeg,
        "decode_webp(Tensor encoded_data, int mode) -> Tensor": _decoder("WEBP"),
        "decode_gif(Tensor encoded_data) -> Tensor": _decoder("GIF"),
        "encode_png(Tensor data, int compression_level) -> Tensor": encode_png,
        "encode_jpeg(Tensor data, int quality) -> Tensor": encode_jpeg,
        "decode_jpegs_cuda(Tensor[] encoded_images, int mode, Device device) -> Tensor[]": (
            lambda files, mode, device: [_decode_jpeg(data, mode).to(device).contiguous() for data in files]
        ),
        "encode_jpegs_cuda(Tensor[] decoded_images, int quality) -> Tensor[]": (
            lambda pictures, quality: [encode_jpeg(each.cpu(), quality).to(each.device) for each in pictures]
        ),
        "_is_compiled_against_turbo() -> bool": lambda: bool(features.check_feature("libjpeg_turbo")),
    },
)
