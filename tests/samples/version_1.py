"""The script of version_1.recording, which names these lines by their numbers."""

import torch
from torch import nn

model = nn.Sequential(nn.Linear(4, 300), nn.Tanh())
hidden = model(torch.randn(1, 4))
hidden.masked_fill(hidden > 0.5, -torch.inf).argmax()
nn.Identity()(torch.arange(3))
