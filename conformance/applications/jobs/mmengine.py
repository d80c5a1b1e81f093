"""Trains with a `Runner`."""

from mmengine.model import BaseModel
from mmengine.runner import Runner

import torch


class Model(BaseModel):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 2)

    def forward(self, x, mode):
        return {"loss": self.layer(x).square().mean()}


loader = torch.utils.data.DataLoader([{"x": row} for row in torch.randn(8, 4)], batch_size=4)
options = dict(train_cfg=dict(by_epoch=True, max_epochs=1), optim_wrapper=dict(optimizer=dict(type="SGD", lr=0.1)))
results = Runner(Model(), "out", loader, randomness=dict(seed=0), **options).train().state_dict()
