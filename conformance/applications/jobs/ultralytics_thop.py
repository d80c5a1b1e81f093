"""Counts a network's operations."""

import thop

import torch
from torch import nn

model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 2))
results = thop.profile(model, (torch.randn(1, 3, 8, 8),))
