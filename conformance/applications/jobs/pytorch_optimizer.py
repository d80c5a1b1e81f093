"""Takes three steps with each of several optimizers."""

from pytorch_optimizer import load_optimizer

import torch

results = []
for name in ("lion", "adabelief", "prodigy", "came", "adafactor", "madgrad"):
    weight = torch.randn(4, 4, requires_grad=True)
    optimizer = load_optimizer(name)([weight], lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        weight.sin().sum().backward()
        optimizer.step()
    results.append(weight)
