"""Tune a Hydra and Lightning project, two trials at a time, with curves in TensorBoard.

python examples/hydra_lightning/tune.py trials=6 trainer.max_epochs=5
tensorboard --logdir logs
"""

import copy
import functools
import logging

import hydra
import lightning
import torch
from hydra.core.singleton import Singleton
from hydra.utils import instantiate
from lightning.pytorch.callbacks import ModelCheckpoint
from omegaconf import OmegaConf

import optuna_mn
from optuna_mn.lightning import PruningCallback, trainer_kwargs

log = logging.getLogger(__name__)
torch.set_float32_matmul_precision("high")
OmegaConf.register_new_resolver("half", lambda number: number // 2)


def objective(cfg, trial, comm):
    cfg = copy.deepcopy(cfg)  # A worker keeps the original for its next trials.
    cfg.model.width = trial.suggest_int("width", 32, 256, log=True)
    cfg.model.lr = trial.suggest_float("lr", 1e-3, 3e-2, log=True)
    log.info("Training %s", OmegaConf.to_container(cfg.model, resolve=True))

    lightning.seed_everything(cfg.seed)
    trainer = lightning.Trainer(
        **trainer_kwargs(trial),
        **cfg.trainer,
        logger=instantiate(cfg.logger, version=trial.number),
        callbacks=[
            PruningCallback(trial, "accuracy"),
            ModelCheckpoint(trial.checkpoint_dir, save_last=True),
        ],
    )
    model, data = instantiate(cfg.model), instantiate(cfg.data)
    trainer.fit(model, data, ckpt_path="last")
    return trainer.validate(model, data)[0]["accuracy"]


@hydra.main(config_path="conf", config_name="config", version_base=None)
def main(cfg):
    # These two lines fix ${now:...} for all ranks, and give them Hydra's state and the resolvers.
    OmegaConf.to_container(cfg, resolve=True)
    setup = functools.partial(Singleton.set_state, Singleton.get_state())

    study = optuna_mn.create_study(
        study_name=cfg.name,
        storage="sqlite:///hydra.db",
        direction="maximize",
        load_if_exists=True,
        comm=optuna_mn.Cluster("torch", ranks=cfg.ranks, setup=setup),
        ranks_per_trial=cfg.ranks_per_trial,
        checkpoint_dir="checkpoints",
        keep_checkpoints=1,
    )
    study.optimize(
        functools.partial(objective, cfg), total_trials=cfg.trials, catch=torch.OutOfMemoryError
    )
    print(f"Best accuracy {study.best_value:.4f} with {study.best_params}")


if __name__ == "__main__":
    main()
