"""The short-time Fourier transform and its inverse."""

from __future__ import annotations

from torchless.core.dispatch.traits import autocast
from torchless.core.forms.registry import OPS, op
from torchless.core.lazy.observing import warn
from torchless.core.routes.fourier import resized
from torchless.core.tensor import Tensor


def _hop_and_window(
    name: str, input: Tensor, n_fft: int, hop_length: int | None, win_length: int | None, window: Tensor | None
) -> tuple[int, Tensor]:
    """The window is centred in `n_fft` values."""
    hop, width = n_fft // 4 if hop_length is None else hop_length, n_fft if win_length is None else win_length
    if hop <= 0 or not 0 < width <= n_fft:
        raise RuntimeError(f"{name}: expected hop_length > 0 and 0 < win_length <= n_fft, but got {hop} and {width}")
    if window is None:
        warn(f"{name}: a window was not provided, so a rectangular one is applied.", stacklevel=2)
        window = input.new_ones(width, dtype=input.dtype.to_real())
    if window.shape != (width,):
        raise RuntimeError(f"{name}: expected a 1D window of win_length={width}, but got size {list(window.shape)}")
    before = (n_fft - width) // 2
    return hop, OPS["torch.constant_pad_nd"](window, (before, n_fft - width - before))


@op("stft")
@autocast(cpu="float32")
def stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    if input.ndim not in (1, 2) or input.dtype._kind in "bi":
        raise RuntimeError("stft: expected a 1D or 2D tensor of floating point or complex values")
    if center and align_to_window is not None:
        raise RuntimeError("stft only supports align_to_window for center = false.")
    hop, taper = _hop_and_window("stft", input, n_fft, hop_length, win_length, window)
    is_complex, signal = input.dtype.is_complex or taper.dtype.is_complex, input
    if return_complex is None and not is_complex:
        raise RuntimeError("stft requires the return_complex parameter be given for real inputs")
    if onesided and is_complex:
        raise RuntimeError("Cannot have onesided output if window or input is complex")
    if center:
        signal = OPS["torch.nn.functional.pad"](signal.unsqueeze(0), [n_fft // 2] * 2, pad_mode).squeeze(0)
    if n_fft > signal.shape[-1]:
        raise RuntimeError(f"stft: expected 0 < n_fft < {signal.shape[-1]}, but got n_fft={n_fft}")
    if align_to_window:
        signal = OPS["torch.constant_pad_nd"](signal, [(n_fft - (win_length or n_fft)) // 2] * 2)
    transform = OPS["torch.fft.fft" if is_complex or onesided is False else "torch.fft.rfft"]
    spectra = transform(signal.unfold(-1, n_fft, hop) * taper, norm="ortho" if normalized else None).mT
    return OPS["torch.view_as_real"](spectra) if return_complex is False else spectra


def _overlap_added(frames: Tensor, hop: int) -> Tensor:
    """Frames that start `hop` apart, summed. Each step adds one hop's worth of every frame."""
    *batch, count, width = frames.shape
    pieces = resized(frames, -(-width // hop) * hop).unflatten(-1, (-1, hop))
    signal = frames.new_zeros((*batch, count + pieces.shape[-2] - 1, hop))
    for start, piece in enumerate(pieces.unbind(-2)):
        signal.narrow(-2, start, count).add_(piece)
    return signal.flatten(-2)[..., : width + hop * (count - 1)]


@op("istft")
def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    if not input.dtype.is_complex or input.ndim not in (2, 3) or not input.numel():
        raise RuntimeError("istft requires a complex 2D or 3D tensor, as stft with return_complex=True gives")
    hop, taper = _hop_and_window("istft", input, n_fft, hop_length, win_length, window)
    onesided = input.shape[-2] != n_fft if onesided is None else onesided
    if input.shape[-2] != (bins := n_fft // 2 + 1 if onesided else n_fft):
        raise RuntimeError(f"istft: expected {bins} frequencies for n_fft={n_fft}, but got {input.shape[-2]}")
    if hop > (win_length or n_fft):
        raise RuntimeError("istft: expected 0 < hop_length <= win_length")
    if onesided if return_complex else taper.dtype.is_complex:
        raise RuntimeError("istft: a complex result needs onesided=False, and a complex window needs return_complex")
    inverse = OPS["torch.fft.ifft" if return_complex else "torch.fft.irfft"]
    frames = inverse(input.mT, n_fft, norm="ortho" if normalized else None) * taper
    start = n_fft // 2 if center else 0
    kept = slice(start, (-start or None) if length is None else start + length)
    envelope = _overlap_added((taper * taper).expand(frames.shape[-2:]), hop)[kept]
    if not input.is_meta and (envelope.abs() < 1e-11).any().item():
        raise RuntimeError("istft: window overlap add min: the overlapping windows leave a sample without weight")
    signal = _overlap_added(frames, hop)[..., kept] / envelope
    return signal if length is None else resized(signal, length)
