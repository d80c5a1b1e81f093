"""Fourier transforms and windows."""

import pytest
from digests import CLOSE, check_with_gradients, digest, noise

import torch
from torch import fft

TRANSFORMS = {
    "fft": lambda x: fft.fft(x, 5, norm="ortho"),
    "ifftn": lambda x: fft.ifftn(x),
    "rfft2": lambda x: fft.rfft2(x, (4, 7)),
    "irfft_even": lambda x: fft.irfft(x + 1j * x.flip(0)),
    "irfft_odd": lambda x: fft.irfft(x + 1j * x.flip(0), 5, dim=0, norm="forward"),
    "hfft2": lambda x: fft.hfft2(x + 1j * x.flip(0)),
    "ihfft2": lambda x: fft.ihfft2(x),
    "shifts": lambda x: fft.fftshift(x) + 2 * fft.ifftshift(x, 0),
    "stft": lambda x: x.stft(4, 2, window=torch.hann_window(4, device=x.device), return_complex=True),
    "istft": lambda x: (x + 1j).istft(4, 1, 3, torch.hamming_window(3, device=x.device), normalized=True, length=5),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_value_and_gradient(name, expect):
    x = torch.randn(3, 6, requires_grad=True)
    result = TRANSFORMS[name](x)
    expect([result, *torch.autograd.grad(result, x, torch.randn(result.shape, dtype=result.dtype))], strides=False)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_meta_gives_the_shape_and_dtype(name):
    real, meta = (TRANSFORMS[name](torch.ones(3, 6, device=device)) for device in ("cpu", "meta"))
    assert (meta.shape, meta.dtype, meta.device.type) == (real.shape, real.dtype, "meta")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("length", [1, 400, 1031])
def test_any_length_stays_on_its_device(length, device, expect):
    spectrum = fft.rfft(torch.randn(2, length).to(device), norm="ortho")
    expect([spectrum[:, ::40], fft.irfft(spectrum, length, norm="ortho")[:, ::80]])


def test_istft_undoes_stft():
    signal, window = torch.randn(2, 200), torch.hann_window(32)
    restored = signal.stft(32, 12, window=window, return_complex=True).istft(32, 12, window=window, length=200)
    torch.testing.assert_close(restored, signal)


def test_frequencies(expect):
    expect([fft.fftfreq(5), fft.fftfreq(4, 0.1), fft.rfftfreq(5, dtype=torch.float64)])


@pytest.mark.parametrize("name", ["hann", "hamming", "blackman", "bartlett", "kaiser"])
def test_windows(name, expect):
    make = getattr(torch, f"{name}_window")
    expect([make(6), make(7, periodic=False), make(1), make(0), getattr(torch.signal.windows, name)(6)])


def test_bad_arguments(expect):
    x = torch.ones(8)
    expect.raises(lambda: fft.rfft(x + 1j))
    expect.raises(lambda: fft.fft(x.half()))
    expect.raises(lambda: fft.fft(x, 0))
    expect.raises(lambda: fft.fft(x, norm="unit"))
    expect.raises(lambda: x.stft(4, window=x[:4]))
    expect.raises(lambda: (x + 1j).view(4, 2).istft(4, 4, window=torch.hann_window(4), center=False))
    expect.raises(lambda: torch.hann_window(4, dtype=torch.int64))


@pytest.mark.parametrize("length", [400, 512])
def test_large_transforms_in_single_precision(length, device, expect):
    signal = torch.randn(48, length).to(device)
    half, whole = torch.fft.rfft(signal), torch.fft.fft(signal)
    results = [half, whole, torch.fft.irfft(half, norm="ortho"), torch.fft.ifft(whole, norm="ortho")]
    expect([result[::23, ::37] for result in results], rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("length", [2, 210, 400, 1024])
def test_many_rows_at_once(length, expect):
    x = noise("cpu", 3, 4200 // length + 7, length, scale=0.3)
    spectrum = torch.fft.rfft(x, norm="ortho")
    check_with_gradients(expect, torch.view_as_real(spectrum), x)
    expect(digest(torch.fft.irfft(spectrum * 1j, length - 1 or 2, norm="ortho")), **CLOSE)
    for transform in (torch.fft.fft2, torch.fft.ifft2):
        expect(digest(torch.view_as_real(transform(torch.complex(x, x.flip(0)), norm="ortho"))), **CLOSE)
