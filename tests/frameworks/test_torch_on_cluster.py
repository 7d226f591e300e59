"""On a `Cluster`, torch's libraries see what they see in a job of the trial's size."""

import os
import signal
import subprocess
import sys

import pytest
import torch
from harness.children import CHILD
from harness.mesh_training import train_on_a_mesh

import optuna_mn

pytestmark = pytest.mark.extended


def test_one_ranks_failure_on_a_mesh_costs_one_trial(launcher):
    def script(me):
        def objective(trial, comm):
            def fail(place):
                if (trial.number, place, me.rank) == (1, "before backward", 1):
                    raise torch.OutOfMemoryError

            return train_on_a_mesh(2, fail)

        me.study().optimize(objective, 3, catch=torch.OutOfMemoryError, failure_timeout=600)

    job = launcher("cluster-torch")(script, 4)

    loss = pytest.approx(train_on_a_mesh(None))
    assert job.value is None
    assert [trial.value for trial in job.trials] == [loss, None, loss]
    assert job.failure(1)["type"] == "OutOfMemoryError"


def test_children_and_accelerate_see_their_own_trial(launcher):
    def script(me):
        def objective(trial, comm):
            from accelerate import Accelerator

            (me.folder / f"trial-{trial.number}").touch()
            me.wait_for(f"trial-{1 - trial.number}")
            line = [sys.executable, "-c", CHILD, str(trial.number)]
            said = subprocess.run(line, stdout=subprocess.PIPE, text=True, check=True).stdout
            loader = Accelerator(cpu=True).prepare(torch.utils.data.DataLoader(range(16), 2))
            seen = optuna_mn.gather([int(x) for batch in loader for x in batch], comm)
            trial.set_user_attr("children", optuna_mn.gather(said.splitlines()[-1:], comm))
            return len(seen)

        me.study(ranks_per_trial=2).optimize(objective, 2)

    job = launcher("cluster-torch")(script, 4)

    assert job.value is None
    seen = [(trial.value, trial.user_attrs["children"]) for trial in job.trials]
    assert seen == [(16, ["0.0 2"] * 2), (16, ["1.0 2"] * 2)]


def test_lightning_resumes_from_last_after_its_worker_died(launcher):
    def script(me):
        def objective(trial, comm):
            import lightning
            from harness.lightning_training import Module

            from optuna_mn.lightning import trainer_kwargs

            def at_step(step):
                if (trial.number, step) == (0, 2):
                    os.kill(os.getpid(), signal.SIGKILL)
                me.note((trial.number, step))

            saver = lightning.pytorch.callbacks.ModelCheckpoint(save_last=True)
            trainer = lightning.Trainer(**trainer_kwargs(trial), max_epochs=4, callbacks=[saver])
            trainer.fit(Module(at_step=at_step), torch.utils.data.DataLoader([0]), ckpt_path="last")
            return 0

        me.study(checkpoint_dir="saved").optimize(objective, total_trials=1)

    job = launcher("cluster-torch")(script, 1)

    assert job.value is None
    assert job.notes == [[(0, 0), (0, 1), (1, 2), (1, 3)]]
