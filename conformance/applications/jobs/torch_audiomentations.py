"""Augments sounds."""

import torch_audiomentations as augmentations

import torch

kinds = (augmentations.Gain, augmentations.AddColoredNoise, augmentations.LowPassFilter, augmentations.Shift)
augment = augmentations.Compose([kind(p=1.0, output_type="tensor") for kind in kinds], output_type="tensor")
results = augment(torch.randn(2, 1, 2000), sample_rate=16000)
