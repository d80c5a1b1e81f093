"""Rounds a weight to four bits."""

from compressed_tensors.quantization import QuantizationArgs, fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams

import torch

weight, arguments = torch.randn(8, 16), QuantizationArgs(num_bits=4, strategy="channel")
scale, zero = calculate_qparams(weight.amin(1, True), weight.amax(1, True), arguments)
results = [scale, fake_quantize(weight, scale, zero, arguments)]
