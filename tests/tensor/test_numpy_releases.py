"""What numpy 1.26 does otherwise than numpy 2 must not show. `make test-lowest` runs these under it."""

import numpy as np
import safetensors.torch

import torch


def test_booleans(device, expect):
    mask = torch.arange(4.0, device=device) > 1
    expect([repr(mask.tolist()), mask.cpu().numpy(), torch.from_numpy(np.arange(4) > 2).to(device) & mask])


def test_arrays_of_tensors(expect):
    x = torch.arange(3.0)
    np.asarray(x)[0] = 7
    expect([np.asarray(x, np.float64), np.array(x), np.asarray(x > 1)])


def test_integers_that_do_not_fit(expect):
    expect(torch.tensor([[-128, 127], [1.9, True]], dtype=torch.int8))
    expect.raises(lambda: torch.tensor([1, 300], dtype=torch.uint8))
    expect.raises(lambda: torch.tensor(2**31, dtype=torch.int32))


def test_random_values_round_once(expect):
    expect(torch.empty(500).uniform_(-0.3, 1.1), atol=0, rtol=0)
    expect(torch._standard_gamma(torch.full((50,), 0.7)))


def test_one_right_side_for_a_batch_of_systems(expect):
    matrices = torch.randn(2, 70, 70, dtype=torch.cdouble)
    expect(torch.linalg.solve(matrices, torch.randn(70, 2, dtype=torch.cdouble)).contiguous())


def test_fourier_transforms_keep_their_precision(expect):
    x = torch.randn(2, 12)
    expect([torch.fft.rfft(x), torch.fft.irfft(torch.fft.rfft(x)), torch.fft.fft(x.double())])


def test_dlpack_shares_writable_memory_or_copies():
    x = torch.zeros(3)
    shared, copied = torch.from_dlpack(x.__dlpack__()), torch.from_dlpack(x.__dlpack__(copy=True, max_version=(1, 0)))
    shared.numpy()[0] = 1
    assert (x.tolist(), copied.tolist()) == ([1, 0, 0], [0, 0, 0])


def test_safetensors_files(device, tmp_path):
    saved = {str(kind): torch.arange(6).view(2, 3).to(kind) for kind in (torch.bool, torch.bfloat16, torch.int64)}
    safetensors.torch.save_file(saved, tmp_path / "file")
    loaded = safetensors.torch.load_file(tmp_path / "file", device)
    torch.testing.assert_close(loaded, {name: value.to(device) for name, value in saved.items()})
