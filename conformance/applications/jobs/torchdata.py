"""Resumes a shuffled loader with workers."""

from torchdata.stateful_dataloader import StatefulDataLoader

import torch

first, second = (StatefulDataLoader(torch.arange(12), 3, shuffle=True, num_workers=1) for _ in range(2))
batch = next(iter(first))
second.load_state_dict(first.state_dict())
results = [batch, list(second)]
