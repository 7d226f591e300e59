"""A Lightning module that holds its trial, and Trainers outside `optimize`."""

import copy
import inspect
import io

import lightning
import optuna
import pytest
import torch

import optuna_mn
from optuna_mn.lightning import PruningCallback, trainer_kwargs


class Module(lightning.LightningModule):
    def __init__(self, trial):
        super().__init__()
        self.save_hyperparameters()
        self.trial = trial
        self.layer = torch.nn.Linear(1, trial.suggest_int("width", 2, 9))
        self.lr = trial.suggest_float("lr", 0.01, 0.1)
        self.optimizer_name = trial.suggest_categorical("optimizer", ["SGD", "Adam"])

    def training_step(self, batch):
        self.log("loss", loss := self.layer(batch[:, None].float()).mean())
        return loss

    def configure_optimizers(self):
        return getattr(torch.optim, self.optimizer_name)(self.parameters(), self.lr)


def fit(trial, epochs=1, ckpt_path=None):
    trainer = lightning.Trainer(
        **trainer_kwargs(trial),
        enable_progress_bar=False,
        enable_model_summary=False,
        max_epochs=epochs,
        callbacks=[PruningCallback(trial, "loss")],
    )
    trainer.fit(Module(trial), torch.utils.data.DataLoader(range(8), 2), ckpt_path=ckpt_path)
    return trainer


def test_a_module_that_holds_its_trial_is_saved_copied_and_resumed(torchrun):
    def script(me):
        def objective(trial, comm):
            first = fit(trial)
            assert copy.deepcopy(Module(trial)).trial is trial
            torch.save(Module(trial), io.BytesIO())
            path = first.checkpoint_callback.best_model_path
            torch.distributed.barrier()
            me.note(fit(trial, 2, path).global_step)
            return 0

        study = me.study(checkpoint_dir="saved")
        study.optimize(objective, 1)
        path = min(study.checkpoint_dir_of(study.best_trial).rglob("*.ckpt"))
        loaded = Module.load_from_checkpoint(path)
        return loaded.trial.params == study.best_params, loaded.layer.out_features

    job = torchrun(script, 2)

    assert job.value == (True, job.trials[0].params["width"])
    assert job.notes == [[4], [4]]


def test_trainer_kwargs_takes_a_trial_from_ask_and_optunas_own(torchrun):
    def script(me):
        def seen(trial):
            trainer = fit(trial)
            return trainer.world_size, trainer.global_step, trainer.default_root_dir

        study = me.study(checkpoint_dir="saved")
        asked = optuna_mn.MultiNodeTrial(study.ask() if me.rank == 0 else None, me.comm)
        results = [seen(asked)]
        assert results[0][2] == str(asked.checkpoint_dir)
        assert "checkpoint_dir" in dict(inspect.getmembers(asked))
        frozen = optuna.create_trial(
            value=0, params=asked.params, distributions=asked.distributions
        )
        return [*results, seen(frozen), seen(optuna.trial.FixedTrial(asked.params))]

    results = torchrun(script, 2).value

    assert [result[:2] for result in results] == [(2, 2)] * 3
    assert len({result[2] for result in results}) == 3


def test_trainer_kwargs_says_what_a_plain_trial_needs():
    with pytest.raises(ValueError, match=r"has none\. Call `optuna_mn\.torch\.world\(\)` first"):
        trainer_kwargs(optuna.trial.FixedTrial({}))
