"""The data: scikit-learn's handwritten digits."""

import lightning
import torch
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset


class Digits(lightning.LightningDataModule):
    def __init__(self, batch_size):
        super().__init__()
        self.batch_size = batch_size
        pixels, labels = load_digits(return_X_y=True)
        x, y = torch.tensor(pixels / 16).float(), torch.tensor(labels)
        # Any power of two of ranks shares these 256 evenly, so the sampler pads nothing.
        self.train = TensorDataset(x[256:], y[256:])
        self.validation = TensorDataset(x[:256], y[:256])

    def train_dataloader(self):
        return DataLoader(self.train, self.batch_size // self.trainer.world_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.validation, 128)
