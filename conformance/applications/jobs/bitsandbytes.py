"""Quantises a weight to NF4 and back."""

from bitsandbytes import functional

import torch

packed, state = functional.quantize_4bit(torch.randn(16, 64), quant_type="nf4")
results = [packed, functional.dequantize_4bit(packed, state)]
