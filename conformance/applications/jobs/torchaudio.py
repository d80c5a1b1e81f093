"""Resamples and filters a sound, and takes its features."""

from torchaudio import functional, transforms

import torch

sound = functional.lowpass_biquad(transforms.Resample(16000, 8000)(torch.randn(1, 4000) / 4), 8000, 3000)
results = [
    sound,
    transforms.MelSpectrogram(8000, n_mels=16)(sound),
    transforms.MFCC(8000, 8, melkwargs={"n_mels": 16})(sound),
]
