"""The model, which knows nothing of the search."""

import lightning
import torch
from torch import nn


class Classifier(lightning.LightningModule):
    def __init__(self, width, bottleneck, lr):
        super().__init__()
        self.save_hyperparameters()
        hidden = [nn.Linear(64, width), nn.ReLU(), nn.Linear(width, bottleneck), nn.ReLU()]
        self.network = nn.Sequential(*hidden, nn.Linear(bottleneck, 10))

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self.network(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        hits = self.network(batch[0]).argmax(1) == batch[1]
        self.log("accuracy", hits.float().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)
