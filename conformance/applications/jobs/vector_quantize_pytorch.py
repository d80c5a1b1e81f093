"""Quantises vectors with learned and with fixed codes."""

from vector_quantize_pytorch import FSQ, ResidualVQ

import torch

vectors = torch.randn(1, 16, 4)
results = [ResidualVQ(dim=4, num_quantizers=2, codebook_size=8)(vectors), FSQ([4, 4, 3, 3])(vectors)]
