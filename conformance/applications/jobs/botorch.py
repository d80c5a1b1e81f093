"""Proposes the next point of a Bayesian search."""

from botorch.acquisition import LogExpectedImprovement
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf

import torch

x = torch.rand(6, 2, dtype=torch.float64)
y = -(x - 0.5).square().sum(1, keepdim=True)
acquisition, bounds = LogExpectedImprovement(SingleTaskGP(x, y), y.max()), torch.tensor([[0.0, 0], [1, 1]]).double()
results = optimize_acqf(acquisition, bounds, q=1, num_restarts=2, raw_samples=8)
