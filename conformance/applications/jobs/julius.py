"""Resamples and filters a sound."""

import julius

import torch

sound = torch.randn(2, 1000)
results = [julius.resample_frac(sound, 3, 2), julius.lowpass_filter(sound, 0.1), julius.split_bands(sound, 8000, 3)]
