"""Compares two pictures, on an untrained backbone."""

import lpips

import torch

results = lpips.LPIPS(net="squeeze", pnet_rand=True)(*torch.rand(2, 1, 3, 32, 32))
