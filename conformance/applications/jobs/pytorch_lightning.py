"""Fits a model, and loads its checkpoint."""

import pytorch_lightning as pl

import torch


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 2)

    def training_step(self, batch, index):
        self.log("loss", loss := self.layer(batch).square().mean())
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


trainer = pl.Trainer(max_epochs=2, gradient_clip_val=1.0, accelerator="cpu")
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(8, 4), batch_size=4, shuffle=True))
results = Model.load_from_checkpoint(trainer.checkpoint_callback.best_model_path).state_dict()
