"""Fits a `Learner` for one cycle."""

from fastai.vision.all import CrossEntropyLossFlat, DataLoaders, Learner, TensorCategory, TensorImage, accuracy

import torch

items = [(TensorImage(torch.randn(4)), TensorCategory(index % 2)) for index in range(8)]
loaders = DataLoaders.from_dsets(items, items, bs=4, num_workers=0)
learner = Learner(loaders, torch.nn.Linear(4, 2), loss_func=CrossEntropyLossFlat(), metrics=accuracy)
learner.fit_one_cycle(2, 0.01)
results = learner.get_preds()
