"""Batches graphs, and takes the gradient of three kinds of layer."""

from torch_geometric import nn
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader

import torch

graphs = [Data(torch.randn(5, 4), torch.randint(5, (2, 8))) for _ in range(2)]
batch = next(iter(DataLoader(graphs, batch_size=2)))
features = batch.x.requires_grad_()
for layer in (nn.GCNConv(4, 8), nn.GATConv(8, 4, heads=2), nn.SAGEConv(8, 2)):
    features = layer(features, batch.edge_index).tanh()
pooled = nn.global_max_pool(features, batch.batch)
results = [pooled, torch.autograd.grad(pooled.sum(), batch.x)]
