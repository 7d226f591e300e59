"""A LightningCLI script with its defaults, whose loss is too small for its progress bar."""

import lightning
import torch
from lightning.pytorch.cli import LightningCLI


class Model(lightning.LightningModule):
    def __init__(self, lr: float = 0.1):
        super().__init__()
        self.lr, self.layer = lr, torch.nn.Linear(1, 1)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def validation_step(self, batch):
        self.log("val_loss", self.lr * 1e-5, prog_bar=True)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(8, 1), batch_size=2)

    val_dataloader = train_dataloader

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


LightningCLI(Model)
