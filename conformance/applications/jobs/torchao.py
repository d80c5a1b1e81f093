"""Runs a layer with int8 weights."""

from torchao.quantization import Int8WeightOnlyConfig, quantize_

import torch

quantize_(model := torch.nn.Sequential(torch.nn.Linear(32, 8)), Int8WeightOnlyConfig())
results = model(torch.randn(2, 32))
