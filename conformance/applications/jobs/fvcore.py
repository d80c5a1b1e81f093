"""Computes losses, and writes and reads a checkpoint. Counting operations needs TorchScript's graph."""

from fvcore.common.checkpoint import Checkpointer
from fvcore.nn import parameter_count, sigmoid_focal_loss_jit, smooth_l1_loss

import torch

Checkpointer(torch.nn.Linear(4, 2), ".").save("model")
Checkpointer(model := torch.nn.Linear(4, 2)).load("model.pth")
logits, targets = model(torch.randn(3, 4)), torch.rand(3, 2)
results = [sigmoid_focal_loss_jit(logits, targets), smooth_l1_loss(logits, targets, 0.5), parameter_count(model)]
