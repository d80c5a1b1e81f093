"""Mines pairs, and takes the gradients of three losses."""

from pytorch_metric_learning import losses, miners

import torch

vectors, labels = torch.randn(12, 8, requires_grad=True), torch.arange(12) % 3
pairs = miners.MultiSimilarityMiner()(vectors, labels)
kinds = (losses.TripletMarginLoss(), losses.NTXentLoss(), losses.ArcFaceLoss(3, 8))
values = [kind(vectors, labels, pairs) for kind in kinds]
results = [values, torch.autograd.grad(sum(values), vectors)]
