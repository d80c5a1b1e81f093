"""Multiplies features by spherical harmonics."""

from e3nn import o3

import torch

harmonics = o3.spherical_harmonics([0, 1], torch.randn(4, 3), normalize=True)
product = o3.FullyConnectedTensorProduct("2x0e + 1x1o", "0e + 1o", "2x0e + 2x1o")
results = [harmonics, product(torch.randn(4, 5), harmonics)]
