"""A Trainer whose trial grows goes on where it left, and gives the values of one that does not."""

import os
import time
from unittest import mock

import pytest
import torch
from harness.commands import rank_log
from harness.growing import growing, sizes
from harness.transformers_training import IS_OLD, samples, trainer_for

pytestmark = pytest.mark.extended

SAVERS = {
    "whose metric never improves": {"monitor": "score", "save_last": True},
    "with a link": {"monitor": "score", "save_last": "link"},
    "that is seldom due": {"every_n_epochs": 3, "save_last": True},
    "by default": {},
}


@pytest.mark.parametrize("saver", SAVERS)
def test_lightning_loses_and_repeats_no_step(launcher, saver):
    def script(me):
        def objective(trial, comm):
            import lightning
            from harness.lightning_training import Module

            from optuna_mn.lightning import PruningCallback, trainer_kwargs

            def at_step(step):
                me.note((trainer.current_epoch, step))
                if step == 2:
                    (me.folder / "may-grow").touch()
                time.sleep(0.2 * (comm.size() == 1))

            saving = lightning.pytorch.callbacks.ModelCheckpoint(**SAVERS[saver])
            callbacks = [PruningCallback(trial, "score"), saving]
            trainer = lightning.Trainer(**trainer_kwargs(trial), max_epochs=8, callbacks=callbacks)
            data = torch.utils.data.DataLoader(range(8), 4 // comm.size())
            trainer.fit(Module(at_step=at_step), data, data, ckpt_path="last")
            return torch.load(saving.best_model_path)["epoch"]

        growing(me, objective, when=(me.folder / "may-grow").exists)

    job = launcher("cluster-torch")(script, 2)

    [trial] = job.trials
    assert sizes(trial) == [1, 2], job.output
    assert job.notes[0] == [(step // 2, step) for step in range(16)]
    assert job.notes[1] == job.notes[0][-len(job.notes[1]) :] != []
    assert list(trial.intermediate_values) == list(range(8))
    assert trial.value == {"that is seldom due": 5, "by default": 7}.get(saver, 0)


@pytest.mark.parametrize("save_strategy", ["epoch", "no"])
def test_hugging_face_gives_the_loss_of_one_rank_and_repeats_no_step(launcher, save_strategy):
    def script(me):
        def objective(trial, comm):
            import transformers
            from transformers.trainer_utils import get_last_checkpoint

            from optuna_mn.transformers import PruningCallback

            class Noting(transformers.TrainerCallback):
                def on_step_end(self, args, state, control, **kwargs):
                    me.note(state.global_step)
                    time.sleep(0.2 * (comm.size() == 1))

            trainer = trainer_for(
                trial.checkpoint_dir,
                comm.size(),
                [PruningCallback(trial, "loss"), Noting()],
                samples(8),
                num_train_epochs=6,
                save_strategy=save_strategy,
                average_tokens_across_devices=True,
            )
            trainer.train(resume_from_checkpoint=get_last_checkpoint(trial.checkpoint_dir))
            return trainer.evaluate()["eval_loss"]

        growing(me, objective)

    job = launcher("cluster-torch")(script, 2)
    if IS_OLD:
        assert job.error.message.startswith("`grow_to` needs transformers 5.5 or later.")
        assert job.notes == [[], []]
        return
    alone = trainer_for(job.folder / "alone", 1, (), samples(8), num_train_epochs=6)
    alone.train()

    [trial] = job.trials
    assert sizes(trial) == [1, 2], job.output
    assert job.notes[0] == list(range(1, 19))
    assert trial.value == pytest.approx(alone.evaluate()["eval_loss"], rel=1e-4)
    assert "`average_tokens_across_devices` has been turned off" in rank_log(job.folder)


@pytest.mark.parametrize("backend", [None, "eager"], ids=["plain", "compiled"])
def test_only_a_language_model_keeps_averaging_its_tokens_across_the_ranks(torchrun, backend):
    def script(me):
        import transformers

        from optuna_mn.transformers import PruningCallback

        def objective(trial, comm):
            config = transformers.GPT2Config(
                vocab_size=30, n_embd=8, n_layer=1, n_head=2, pad_token_id=0
            )
            model, rows = transformers.GPT2ForSequenceClassification(config), samples(4)
            if trial.number == 1:
                model = transformers.GPT2LMHeadModel(config)
                rows = [row | {"labels": row["input_ids"]} for row in rows]
            arguments = transformers.TrainingArguments(
                "run",
                max_steps=1,
                eval_strategy="epoch",
                use_cpu=True,
                torch_compile_backend=backend,
            )
            callbacks = [PruningCallback(trial, "loss")]
            transformers.Trainer(model, arguments, None, rows, rows, callbacks=callbacks).train()
            me.note((arguments.average_tokens_across_devices, len(model._forward_pre_hooks)))
            return 0

        with mock.patch.dict(os.environ):
            me.study().optimize(objective, 2)

    job = torchrun(script, 2)

    # An older classifier is not given the number of items, and its loss is not multiplied.
    assert job.notes == [[(IS_OLD, 0), (True, 0)]] * 2, job.output
    assert job.output.count("the loss of GPT2ForSequenceClassification") == (0 if IS_OLD else 2)
