"""A Lightning script with its default progress bar, which knows nothing of Optuna."""

import argparse
import os

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float)
parser.add_argument("--epochs", type=int, default=os.environ.get("EPOCHS", 3))
parser.add_argument("--devices", type=int, default=os.environ["WORLD_SIZE"])
parser.add_argument("--root_dir", help="where the CSV logger writes, if there is to be one")
parser.add_argument("--tqdm", action="store_true", help="the default bar where rich is missing")
args = parser.parse_args()


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        loss = torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        loss = torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])
        self.log("val_loss", loss, prog_bar=True, sync_dist=True)

    def on_validation_end(self):
        if args.root_dir:
            print("exactly", self.trainer.callback_metrics["val_loss"].item())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), args.lr)


torch.manual_seed(0)
x = torch.randn(32, 4)
batches = DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), batch_size=8)
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=args.devices,
    strategy="ddp",
    max_epochs=args.epochs,
    logger=lightning.pytorch.loggers.CSVLogger(args.root_dir) if args.root_dir else False,
    enable_checkpointing=False,
    callbacks=[lightning.pytorch.callbacks.TQDMProgressBar()] if args.tqdm else None,
)
trainer.fit(Regression(), batches, batches)
