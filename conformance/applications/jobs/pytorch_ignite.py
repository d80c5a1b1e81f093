"""Trains and evaluates with engines."""

from ignite.engine import create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import Accuracy, Loss

import torch

model, loss = torch.nn.Linear(4, 3), torch.nn.CrossEntropyLoss()
batches = [(torch.randn(4, 4), torch.randint(3, (4,))) for _ in range(2)]
create_supervised_trainer(model, torch.optim.SGD(model.parameters(), 0.1), loss).run(batches, 2)
results = create_supervised_evaluator(model, {"accuracy": Accuracy(), "loss": Loss(loss)}).run(batches).metrics
