"""Summarises a network."""

from torchinfo import summary

from torch import nn

found = summary(nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(144, 2)), (1, 3, 8, 8))
results = [found.total_params, found.total_mult_adds, found.total_output_bytes, found.total_param_bytes]
