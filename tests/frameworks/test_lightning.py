"""Lightning inside a trial."""

import os
import shutil
import signal
import time
import weakref

import lightning
import optuna
import pytest
import torch
from harness.lightning_training import Module

import optuna_mn
from optuna_mn.lightning import PruningCallback, trainer_kwargs

SIZE = 24


def fit(trial, module, monitor="score", ckpt_path=None, **arguments):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    callbacks = [PruningCallback(trial, monitor)]
    trainer = lightning.Trainer(
        **trainer_kwargs(trial), **quiet, **{"max_epochs": 2} | arguments, callbacks=callbacks
    )
    loader = torch.utils.data.DataLoader(range(SIZE), 2)
    trainer.fit(module, loader, loader, ckpt_path=ckpt_path)
    return module.score


@pytest.mark.extended
def test_two_trials_at_once_each_on_the_whole_dataset(torchrun):
    def script(me):
        def objective(trial, comm):
            me.note(sum(ref() is not None for ref in modules))
            module = Module(score=float(trial.number % 2))
            modules.append(weakref.ref(module))
            (me.folder / f"group-{me.rank // 2}").touch()
            me.wait_for(f"group-{1 - me.rank // 2}")
            try:
                return fit(trial, module, val_check_interval=0.5)
            finally:
                trial.set_user_attr("seen", sorted(set(optuna_mn.gather(module.seen, comm))))
                trial.set_user_attr("folder", str(trial.checkpoint_dir))

        modules, pruner = [], optuna.pruners.ThresholdPruner(upper=0.5, n_warmup_steps=1)
        me.study(ranks_per_trial=2, pruner=pruner, checkpoint_dir="saved").optimize(objective, 4)
        return lightning.pytorch.utilities.rank_zero_only.rank

    job = torchrun(script, 4)

    assert job.values == [0, 1, 2, 3]
    assert job.states == ["COMPLETE", "PRUNED"] * 2
    assert [sorted(t.intermediate_values) for t in job.trials] == [[0, 1, 2, 3], [0, 1]] * 2
    assert {alive for notes in job.notes for alive in notes} == {0}
    for trial in job.trials:
        assert trial.user_attrs["seen"] == list(range(SIZE))
        saved = os.listdir(f"{trial.user_attrs['folder']}/checkpoints")
        assert saved == ["epoch=0-step=6.ckpt" if trial.number % 2 else "epoch=1-step=12.ckpt"]


@pytest.mark.extended
def test_a_failure_in_the_very_first_trial_costs_only_that_trial(launcher):
    def script(me):
        def objective(trial, comm):
            def at_step(step):
                if (trial.number, step, me.rank) == (0, 3, 1):
                    raise MemoryError

            me.note(trainer_kwargs(trial)["default_root_dir"])
            return fit(trial, Module(at_step=at_step))

        me.study().optimize(objective, 2, catch=MemoryError, failure_timeout=600)

    # Lightning would take mpiexec for a cluster of its own to manage.
    job = launcher("torch-mpiexec").to_the_end(script, 2)

    assert job.value is None
    assert job.states == ["FAIL", "COMPLETE"]
    assert (job.failure(0)["rank"], job.failure(0)["type"]) == (1, "MemoryError")
    assert job.notes[0] == job.notes[1]
    assert len(set(job.notes[0])) == 2


@pytest.mark.extended
@pytest.mark.xdist_group("torch-frameworks")
def test_sigterm_is_not_exit_code_0_and_the_retry_reports_on(torchrun):
    def script(me):
        def objective(trial, comm):
            def at_step(step):
                if (trial.number, step, me.rank) == (0, 8, 1):
                    os.kill(os.getpid(), signal.SIGTERM)

            last = next(trial.checkpoint_dir.glob("checkpoints/*.ckpt"), None)
            return fit(trial, Module(at_step=at_step), ckpt_path=last, max_epochs=3)

        signal.signal(signal.SIGTERM, lambda *args: me.note("handled"))
        me.study(checkpoint_dir="saved", load_if_exists=True).optimize(objective, total_trials=1)

    stopped = torchrun.to_the_end(script, 2)
    resumed = torchrun(script, 2)

    assert stopped.exit_code != 0
    assert stopped.error[:2] == ("SystemExit", "143")
    assert stopped.notes[1][0] == "handled"
    assert resumed.states == ["FAIL", "COMPLETE"]
    assert [sorted(trial.intermediate_values) for trial in resumed.trials] == [[0], [0, 1, 2]]


@pytest.mark.parametrize(
    ("arguments", "folds", "state", "reports"),
    [
        ({"max_epochs": 2}, 1, "COMPLETE", 2),
        ({"max_epochs": 5, "check_val_every_n_epoch": 2}, 1, "COMPLETE", 2),
        ({"max_epochs": 3}, 1, "PRUNED", 2),
        ({"max_epochs": 2}, 2, "PRUNED", 2),
    ],
)
def test_the_last_validation_never_prunes(torchrun, arguments, folds, state, reports):
    def script(me):
        def objective(trial, comm):
            callbacks = [PruningCallback(trial, "score")]
            loader = torch.utils.data.DataLoader(range(4), 2)
            for _ in range(folds):
                quiet = {"enable_progress_bar": False, "enable_checkpointing": False}
                settings = trainer_kwargs(trial) | quiet | arguments
                trainer = lightning.Trainer(**settings, logger=False, callbacks=callbacks[:])
                trainer.fit(Module(score=1.0), loader, loader)
            return 0

        pruner = optuna.pruners.ThresholdPruner(upper=0.5, n_warmup_steps=1)
        me.study(pruner=pruner).optimize(objective, 1)

    job = torchrun(script, 2)

    assert (job.value, job.states) == (None, [state])
    assert len(job.trials[0].intermediate_values) == reports


def test_a_missing_monitor_is_named_beside_the_logged_keys(torchrun):
    job = torchrun(lambda me: me.study().optimize(lambda t, c: fit(t, Module(), "scroe"), 1), 2)

    assert "monitors 'scroe', but the module has logged ['score']" in job.error.message


def test_trainer_kwargs_needs_the_default_group(torchrun):
    def script(me):
        study = me.study(comm=torch.distributed.new_group())
        study.optimize(lambda trial, comm: trainer_kwargs(trial), 1)

    assert "comm=optuna_mn.torch.world()" in torchrun(script, 2).error.message


@pytest.mark.parametrize(
    ("package", "logs"),
    [("lightning.pytorch", None), ("pytorch_lightning", None), ("lightning.pytorch", "shared")],
)
def test_last_resumes_each_fold_of_a_retried_trial_and_no_other_trial(torchrun, package, logs):
    def script(me):
        import importlib

        pl = importlib.import_module(package)

        def objective(trial, comm):
            class Model(pl.LightningModule):
                def __init__(self):
                    super().__init__()
                    self.layer = torch.nn.Linear(1, 1)

                def training_step(self, batch):
                    if (trial.number, fold, self.current_epoch) == (0, 1, 2):
                        os.kill(os.getpid(), signal.SIGTERM)
                        time.sleep(60)
                    me.note((trial.number, fold, self.current_epoch))
                    self.log("score", 0.0)
                    return self.layer(batch).sum()

                def configure_optimizers(self):
                    return torch.optim.SGD(self.parameters(), 0.1)

            pruning = PruningCallback(trial, "score")
            for fold in range(3):  # noqa: B007
                trainer = pl.Trainer(
                    **trainer_kwargs(trial),
                    max_epochs=3,
                    logger=pl.loggers.CSVLogger(logs) if logs else None,
                    callbacks=[pruning, pl.callbacks.ModelCheckpoint(save_last=True)],
                    enable_progress_bar=False,
                )
                loader = torch.utils.data.DataLoader(torch.ones(2, 1))
                trainer.fit(Model(), loader, ckpt_path="last")
            return 0

        study = me.study(checkpoint_dir="saved")
        with pytest.raises(SystemExit):
            study.optimize(objective, total_trials=2)
        study.optimize(objective, total_trials=2)

    job = torchrun(script, 2)

    assert job.value is None
    steps = [(fold, epoch) for fold in range(3) for epoch in range(3)]
    expected = [(0, *step) for step in steps[:5]] + [(1, *step) for step in steps[5:]]
    assert job.notes == [expected + [(2, *step) for step in steps]] * 2
    reported = [sorted(trial.intermediate_values) for trial in job.trials]
    assert reported == [list(range(5)), list(range(9)), list(range(9))]


@pytest.mark.extended
def test_a_plain_trainer_is_refused_before_it_trains_and_the_advice_works(launcher):
    def script(me):
        def objective(trial, comm):
            module = Module(at_step=me.note)
            trainer = lightning.Trainer(max_epochs=1, callbacks=[PruningCallback(trial, "score")])
            trainer.fit(module, torch.utils.data.DataLoader(range(SIZE), 2))

        with pytest.raises(ValueError, match=r"trainer_kwargs\(trial\).*`ranks_per_trial=1`"):
            me.study().optimize(objective, 1)
        study = me.study(load_if_exists=True, ranks_per_trial=1)
        study.optimize(lambda trial, comm: fit(trial, Module()), 2)

    job = launcher("cluster-torch")(script, 2)

    assert (job.value, job.notes) == (None, [[], []])
    assert job.states == ["FAIL", "COMPLETE", "COMPLETE"]


def test_a_save_that_is_cut_short_leaves_the_last_checkpoint_whole(tmp_path, monkeypatch):
    def copy_half(source, target):
        """As `shutil.move` does between disks, until the time limit comes."""
        with open(source, "rb") as whole, open(target, "wb") as half:
            half.write(whole.read(100))
        os.remove(source)
        raise SystemExit(143)

    saver, last = lightning.pytorch.plugins.TorchCheckpointIO(), tmp_path / "last.ckpt"
    saver.save_checkpoint({"epoch": 1}, last)
    monkeypatch.setattr(shutil, "move", copy_half)

    with pytest.raises(SystemExit):
        saver.save_checkpoint({"epoch": 2}, str(last))

    assert (os.listdir(tmp_path), torch.load(last)) == (["last.ckpt"], {"epoch": 1})
