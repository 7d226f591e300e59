"""Tune a Lightning classifier on the AUC of the whole validation set, with pruning.

python examples/lightning_digits.py
"""

import lightning
import torch
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import optuna_mn
from optuna_mn.lightning import PruningCallback, trainer_kwargs
from optuna_mn.torch import EpochOutputs

digits = load_digits()
x, y = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
train = TensorDataset(x[:1500], y[:1500])
validation = TensorDataset(x[1500:], y[1500:], torch.arange(297))  # with each sample's index


class Classifier(lightning.LightningModule):
    def __init__(self, width, lr, comm):
        super().__init__()
        layers = [nn.Linear(64, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, 10)]
        self.network = nn.Sequential(*layers)
        self.lr, self.comm, self.outputs = lr, comm, EpochOutputs()

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def validation_step(self, batch):
        images, labels, index = batch
        self.outputs.add(scores=self.network(images).softmax(1), labels=labels, index=index)

    def on_validation_epoch_end(self):
        whole = self.outputs.gather(self.comm, indices="index")  # drops the sampler's padding
        self.auc = roc_auc_score(whole["labels"], whole["scores"], multi_class="ovr")
        self.log("auc", self.auc, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


def fit(trial, model, epochs):
    trainer = lightning.Trainer(
        **trainer_kwargs(trial),
        max_epochs=epochs,
        callbacks=[PruningCallback(trial, "auc")],
        num_sanity_val_steps=0,  # AUC needs every class, which two batches may lack
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(train, 64, shuffle=True), DataLoader(validation, 64))
    return model.auc


def objective(trial, comm):
    width = trial.suggest_int("width", 8, 128, log=True)
    lr = trial.suggest_float("lr", 1e-4, 0.1, log=True)
    return fit(trial, Classifier(width, lr, comm), epochs=4)


if __name__ == "__main__":
    study = optuna_mn.create_study(
        study_name="lightning",
        storage="sqlite:///lightning.db",
        sampler=optuna_mn.CurveSampler(seed=0),
        direction="maximize",
        load_if_exists=True,
        comm=optuna_mn.Cluster("torch", ranks=2),
    )
    study.optimize(objective, n_trials=8)
    print(f"Best AUC {study.best_value:.4f} with {study.best_params}")
