"""Takes a gradient through activation checkpointing, as BLIP does."""

from fairscale.nn.checkpoint.checkpoint_activations import checkpoint_wrapper

import torch

model = checkpoint_wrapper(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(), torch.nn.GELU()))
model(x := torch.randn(3, 4, requires_grad=True)).sum().backward()
results = [x.grad, model[0].weight.grad]
