"""A tiny Lightning module that notes the samples which it has seen."""

import lightning
import torch


class Module(lightning.LightningModule):
    def __init__(self, score=0.0, at_step=lambda step: None):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.score, self.at_step, self.seen = score, at_step, []

    def training_step(self, batch):
        self.seen += batch.tolist()
        self.at_step(self.global_step)
        return self.layer(batch[:, None].float()).sum()

    def validation_step(self, batch):
        self.log("score", self.score, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)
