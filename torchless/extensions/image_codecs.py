"""The operators behind `torchvision.io`, through Pillow. Pictures are channels last in memory, as its own are."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageSequence, features

import torch
from torch import Tensor
from torchless.extensions.serving import serve

UNCHANGED, GRAY, GRAY_ALPHA, RGB, RGB_ALPHA = range(5)  # the others are also their numbers of channels
_GRAY_WEIGHTS = np.array([9794, 19234, 3740])  # libpng's, of 2**15, for the shares that torchvision gives it
# For an EXIF orientation: whether to transpose, and then what to flip.
_UPRIGHT = {2: (0, [2]), 3: (0, [1, 2]), 4: (0, [1]), 5: (1, []), 6: (1, [2]), 7: (1, [1, 2]), 8: (1, [1])}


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
    except Image.UnidentifiedImageError as error:
        raise RuntimeError(f"{context}: its first bytes are those of no such file") from error
    except (OSError, SyntaxError, ValueError, EOFError, IndexError, Image.DecompressionBombError) as error:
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


def _png_samples(image: Any, content: bytes) -> np.ndarray:
    """Pillow keeps only the high bytes of 16-bit colour, so it is asked for the others too."""
    if image.mode == "I;16" or not (stored := image.tile[0].args).endswith(";16B"):
        return np.array(image.convert("L") if image.mode == "1" else image)
    again = Image.open(io.BytesIO(content))
    again.tile = [image.tile[0]._replace(args="RGBA" if stored == "LA;16B" else stored.replace("16B", "16L"))]
    if stored == "LA;16B":
        return np.array(again).view(">u2").astype(np.uint16)
    return np.array(image).astype(np.uint16) << 8 | np.array(again)


def _gray(colour: np.ndarray, gamma: float) -> np.ndarray:
    """As libpng mixes it: in linear light, if the file says how its values are encoded."""
    top = np.iinfo(colour.dtype).max
    if abs(gamma - 1) < 0.05:
        return (colour @ _GRAY_WEIGHTS + (1 << 14) * (top > 255) >> 15).astype(colour.dtype)
    levels = np.arange(top + 1) / top
    linear, encoded = (np.rint(top * levels**power).astype(colour.dtype) for power in (1 / gamma, gamma))
    mixed = encoded[linear[colour] @ _GRAY_WEIGHTS + (1 << 14) >> 15]
    return np.where(np.ptp(colour, -1) == 0, colour[..., 0], mixed)


def _png(image: Any, mode: int, content: bytes) -> np.ndarray:
    if mode not in range(5):
        raise ValueError(f"{mode} is no ImageReadMode")
    pixels = np.atleast_3d(
        np.array(image.convert("RGBA")) if mode and image.mode == "P" else _png_samples(image, content)
    )
    if mode in (UNCHANGED, pixels.shape[2]):
        return pixels
    colour, alpha = np.split(pixels, [1 if pixels.shape[2] < 3 else 3], 2)
    if mode >= RGB:
        colour = np.broadcast_to(colour, (*colour.shape[:2], 3))
    elif colour.shape[2] == 3:
        colour = _gray(colour, 0.45455 if "srgb" in image.info else image.info.get("gamma") or 1)[..., None]
    alpha = alpha if alpha.size else np.full_like(colour[..., :1], np.iinfo(colour.dtype).max)
    return np.concatenate([colour, alpha] if mode in (GRAY_ALPHA, RGB_ALPHA) else [colour], 2)


def _jpeg(image: Any, mode: int, content: bytes) -> np.ndarray:
    if mode not in (UNCHANGED, GRAY, RGB):
        raise ValueError("a JPEG file is read as UNCHANGED, GRAY or RGB")
    if mode == UNCHANGED:
        return ~np.array(image) if image.mode == "CMYK" else np.array(image)  # Pillow inverts what the file holds
    if mode == GRAY:
        image.draft("L", None)  # the file's own luminance
    return np.array(image.convert("L" if mode == GRAY else "RGB"))


def _webp(image: Any, mode: int, content: bytes) -> np.ndarray:
    if image.is_animated:
        raise ValueError("it is animated")
    return np.array(image.convert({RGB: "RGB", RGB_ALPHA: "RGBA"}.get(mode, image.mode)))


def _gif(image: Any, mode: int, content: bytes) -> np.ndarray:
    """Always RGB, with the background colour where it is transparent. The frames of an animation are stacked."""
    palette, at = bytes(getattr(image.global_palette, "palette", b"")), 3 * image.info.get("background", 0)
    background = np.frombuffer(palette[at : at + 3].ljust(3, b"\0"), np.uint8)
    frames = np.stack([np.array(frame.convert("RGBA")) for frame in ImageSequence.Iterator(image)])
    pixels = np.where(frames[..., 3:] > 0, frames[..., :3], background)
    return pixels if len(pixels) > 1 else pixels[0]


_DECODERS = {"PNG": _png, "JPEG": _jpeg, "MPO": _jpeg, "WEBP": _webp, "GIF": _gif}


def _decoder(*formats: str) -> Any:
    def decode(data: Tensor, mode: int = UNCHANGED, apply_exif_orientation: bool = False) -> Tensor:
        content = _bytes_of(data)
        with _as_runtime_error(f"The picture cannot be decoded as {' or '.join(formats)}"):
            image: Any = Image.open(io.BytesIO(content), formats=formats)
            picture = torch.from_numpy(np.atleast_3d(_DECODERS[image.format](image, mode, content))).movedim(-1, -3)
            turns = apply_exif_orientation and image.format not in ("WEBP", "GIF")
            orientation = image.getexif().get(ExifTags.Base.Orientation) if turns else None
        if orientation not in _UPRIGHT:
            return picture
        transposed, flipped = _UPRIGHT[orientation]
        return (picture.mT if transposed else picture).flip(flipped)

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
