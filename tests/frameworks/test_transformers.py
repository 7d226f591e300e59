"""The Hugging Face Trainer inside a trial."""

import glob
import os
import re
import signal
import sys
import time

import optuna
import pytest
import torch
from harness import docs, processes
from harness.commands import rank_log, run_script
from harness.transformers_training import IS_OLD, SIZE, samples, trainer_for

import optuna_mn


def train(trial, comm, at_step=lambda step: None):
    """Resumes if it can, and notes which samples the trial's ranks have trained on."""
    from optuna_mn.transformers import PruningCallback, latest_checkpoint

    def watch(model, args, kwargs):
        if model.training:
            at_step(trainer.state.global_step)
            seen.extend(kwargs["input_ids"][:, 0].tolist())

    trial.set_user_attr("folder", str(trial.checkpoint_dir))
    trainer = trainer_for(trial.checkpoint_dir, comm.size(), [PruningCallback(trial, "score")])
    seen = []
    trainer.model.register_forward_pre_hook(watch, with_kwargs=True)
    trainer.train(latest_checkpoint(trial.checkpoint_dir))
    trial.set_user_attr("seen", sorted(optuna_mn.gather(seen, comm)))
    return trainer.evaluate()["eval_score"]


class PruneSome(optuna.pruners.BasePruner):
    def prune(self, study, trial):
        return trial.params["fate"] == "pruned" and trial.last_step == 6


def one_process_score(folder):
    alone = trainer_for(folder, 1)
    alone.train()
    return alone.evaluate()["eval_score"]


@pytest.mark.extended
def test_a_search_in_two_groups_with_pruning_a_failure_and_a_resumed_trial(torchrun, tmp_path):
    def script(me):
        def objective(trial, comm):
            def at_step(step):
                if (fate, step, comm.rank()) == ("out of memory", 4, 1):
                    raise torch.OutOfMemoryError
                if (fate, step) == ("stopped", 4) and trial.number == 4:
                    os.kill(os.getpid(), signal.SIGTERM)
                    time.sleep(60)

            fate = trial.suggest_categorical("fate", fates)
            (me.folder / f"group-{me.rank // 2}").touch()
            me.wait_for(f"group-{1 - me.rank // 2}")
            return train(trial, comm, at_step)

        fates = ["healthy", "pruned", "out of memory", "healthy too", "stopped"]
        study = me.study(ranks_per_trial=2, checkpoint_dir="saved", pruner=PruneSome())
        for fate in fates if me.rank == 0 else ():
            study.enqueue_trial({"fate": fate})
        study.optimize(objective, 4, catch=torch.OutOfMemoryError, failure_timeout=600)
        with pytest.raises(SystemExit):
            study.optimize(objective, 1, failure_timeout=600)
        study.optimize(objective, 1)
        after = trainer_for(me.folder / "after", 4)
        return after.args.world_size, after.is_world_process_zero()

    job = torchrun(script, 4)

    assert job.values == [(4, rank == 0) for rank in range(4)]
    assert job.states == ["COMPLETE", "PRUNED", "FAIL", "COMPLETE", "FAIL", "COMPLETE"]
    healthy, pruned, _, healthy_too, _, resumed = job.trials
    assert job.failure(2)["type"] == "OutOfMemoryError"
    saved = glob.glob("checkpoint-*", root_dir=pruned.user_attrs["folder"])
    assert sorted(saved) == ["checkpoint-3", "checkpoint-6"]
    reports = [sorted(trial.intermediate_values) for trial in job.trials]
    assert reports == [[3, 6, 9], [3, 6], [3], [3, 6, 9], [3], [3, 6, 9]]
    expected = one_process_score(tmp_path / "alone")
    for trial, epochs in ((healthy, 3), (healthy_too, 3), (resumed, 2)):
        assert trial.user_attrs["seen"] == sorted(list(range(SIZE)) * epochs)
        assert trial.value == pytest.approx(expected, rel=1e-5)
    assert abs(healthy.intermediate_values[3] - expected) > 1e-3


@pytest.mark.parametrize(
    ("monitor", "arguments", "words"),
    [
        ("scroe", {}, "monitors 'scroe', but the evaluation gave ['epoch', 'eval_loss', "),
        ("score", {"eval_strategy": "no"}, 'Pass "epoch" or "steps"'),
        # An older Trainer takes the CPUs by itself.
        *[("score", {"use_cpu": False}, "runs on 1 process(es), but the trial has 2")]
        * (not IS_OLD),
    ],
)
def test_a_callback_that_cannot_work_says_why(torchrun, monitor, arguments, words):
    def script(me):
        from optuna_mn.transformers import PruningCallback

        def objective(trial, comm):
            trainer_for(me.folder, 2, [PruningCallback(trial, monitor)], **arguments).train()

        me.study().optimize(objective, 1)

    assert words in torchrun(script, 2).error.message


def test_pruning_between_steps_on_one_of_several_data_sets(torchrun):
    def script(me):
        from optuna_mn.transformers import PruningCallback

        def objective(trial, comm):
            trial.suggest_categorical("fate", ["pruned"])
            trainer = trainer_for(
                me.folder / "saved",
                2,
                [PruningCallback(trial, "eval_b_score")],
                {"a": samples(3), "b": samples(7), "c": samples(4)},
                eval_strategy="steps",
                eval_steps=2,
                save_strategy="steps",
                save_steps=6,
            )
            trainer.evaluate()
            trainer.train()

        me.study(pruner=PruneSome()).optimize(objective, 1)

    job = torchrun(script, 2)

    assert job.value is None
    assert job.states == ["PRUNED"]
    assert sorted(job.trials[0].intermediate_values) == [2, 4, 6]
    assert (job.folder / "saved/checkpoint-6/trainer_state.json").exists()


def test_the_last_evaluation_never_prunes(torchrun):
    def script(me):
        pruner = optuna.pruners.ThresholdPruner(upper=-1, n_warmup_steps=9)
        me.study(pruner=pruner, checkpoint_dir="saved").optimize(train, 1)

    job = torchrun(script, 2)

    assert (job.value, job.states) == (None, ["COMPLETE"])
    assert sorted(job.trials[0].intermediate_values) == [3, 6, 9]


WITHOUT_THE_CALLBACK = """
    import optuna_mn

    def objective(trial, comm):
        from harness.transformers_training import samples, trainer_for

        averaging = {"average_tokens_across_devices": True, "save_strategy": "no"}
        trainer = trainer_for("out", trial.world_size, (), samples(8), **averaging)
        trainer.train()
        return trainer.evaluate()["eval_loss"]

    study = optuna_mn.create_study(comm=optuna_mn.Cluster("torch", ranks=2))
    study.optimize(objective, 1)
    print(study.best_value)
"""


@pytest.mark.extended
def test_a_trainer_with_no_callback_that_is_imported_late_gives_the_loss_of_one_rank(tmp_path):
    output = run_script(tmp_path, WITHOUT_THE_CALLBACK)
    alone = trainer_for(tmp_path / "alone", 1, (), samples(8))
    alone.train()

    assert float(output.split()[-1]) == pytest.approx(alone.evaluate()["eval_loss"], rel=1e-4)


@pytest.mark.parametrize(
    "name", ["trainer_state.json", "model.safetensors", "optimizer.pt", "rng_state.pth"]
)
def test_a_checkpoint_with_a_file_that_is_cut_short_is_passed_over(tmp_path, name):
    from optuna_mn.transformers import latest_checkpoint

    assert latest_checkpoint(tmp_path / "missing") is None
    trainer_for(tmp_path, 1, num_train_epochs=4).train()
    (tmp_path / "checkpoint-15").mkdir()
    (tmp_path / "checkpoint-best").mkdir()
    (tmp_path / "checkpoint-12/mine.bin").write_bytes(b"no zip")
    assert latest_checkpoint(str(tmp_path)) == tmp_path / "checkpoint-12"

    file = tmp_path / "checkpoint-12" / name
    for size in (file.stat().st_size - 30, 1, 0):
        os.truncate(file, size)
        assert latest_checkpoint(tmp_path) == tmp_path / "checkpoint-9"


AROUND_THE_SNIPPET = """
import functools, os, signal, time
import optuna_mn, torch, transformers
from harness.transformers_training import samples, trainer_for

DRIVER = os.getpid()
TrainingArguments = functools.partial(transformers.TrainingArguments, use_cpu=True)

def make_model():
    return trainer_for("unused", 2).model

class Trainer(transformers.Trainer):
    def __init__(self, model, arguments, _, **rest):
        super().__init__(model, arguments, None, samples(16), samples(4), **rest)

    def train(self, resume_from_checkpoint):
        print("It resumes from", resume_from_checkpoint)
        super().train(resume_from_checkpoint)

    def _save_optimizer_and_scheduler(self, folder):
        if folder.endswith("checkpoint-2") and self.args.should_save and os.path.exists("limit"):
            os.remove("limit")
            os.kill(DRIVER, signal.SIGTERM)
            time.sleep(60)
        super()._save_optimizer_and_scheduler(folder)
"""


@pytest.mark.extended
def test_the_manuals_snippet_resumes_after_a_time_limit_in_mid_save(tmp_path):
    snippet = docs.snippet("pytorch.md", "TrainingArguments(").replace("trials=20", "trials=1")
    script = AROUND_THE_SNIPPET + snippet.replace('Cluster("torch")', 'Cluster("torch", ranks=2)')
    (tmp_path / "tune.py").write_text(script)
    (tmp_path / "limit").touch()

    code, output = processes.run([sys.executable, "tune.py"], tmp_path)
    assert code == 143, output
    assert len(list(tmp_path.glob("checkpoints/*/trial-0/checkpoint-2/model.safetensors"))) == 1
    output = run_script(tmp_path, script)

    assert "Trial 1 finished with value" in output
    assert re.search(r"It resumes from \S+/trial-0/checkpoint-1\n", rank_log(tmp_path, 1))
