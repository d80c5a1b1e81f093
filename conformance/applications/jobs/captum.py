"""Attributes a prediction in three ways."""

from captum import attr

import torch

model, x = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2)), torch.randn(2, 4)
kinds = (attr.IntegratedGradients, attr.DeepLift, attr.FeatureAblation)
results = [kind(model).attribute(x, target=1) for kind in kinds]
